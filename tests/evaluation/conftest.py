"""Real runs of a tiny model, which the tests of `eval` share."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from evaluating import tickets
from runs import launched
from support import build_model, chats, write_data

TUNED = ["lm_head", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj"]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Trains, in a new project folder, on what `prepare` writes there. The head is tuned too, which learns fast."""

    def train(prepare, **settings):
        home = tmp_path_factory.mktemp("project")
        with chdir(home), pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLX_DATAPREP_CACHE", str(home / "cache"))
            lora = {"rank": 16, "scale": 4, "dropout": 0, "keys": TUNED}
            Path("recipe.yaml").write_text(json.dumps({"lora_parameters": lora}))
            prepare()
            launched("tiny", config="recipe.yaml", **{"batch_size": 1, "val_batches": 1} | settings)
        return home

    return train


@pytest.fixture(scope="session")
def classifier(trained):
    """An adapter that has learned three labels."""

    def prepare():
        build_model(Path("tiny"))
        write_data(Path("data"), train=tickets(42), valid=tickets(24, 42))

    return trained(prepare, train_on="assistant", batch_size=3, iters=36, learning_rate=1.5e-3, save_every=2)


@pytest.fixture(scope="session")
def stock(trained):
    """An adapter that was trained on free text with --mask-prompt."""

    def prepare():
        build_model(Path("tiny"))
        write_data(Path("data"), train=chats(30), valid=chats(3, 100), test=chats(5, 200))

    return trained(prepare, mask_prompt=True, iters=30, learning_rate=2e-3)


@pytest.fixture
def adapter(stock):
    """A copy of the stock run's adapter, free to change."""
    return Path(shutil.copytree(stock / "adapters", "copied"))


@pytest.fixture
def labeller(classifier):
    """A copy of the classifier's adapter, free to change."""
    return Path(shutil.copytree(classifier / "adapters", "labeller"))
