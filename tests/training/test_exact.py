from itertools import islice
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset, TextDataset
from runs import SCRIPTS, launched, read_record, run, train
from support import chat, chats, user, words, write_data

from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.trainer import batches as exact
from mlx_dataprep.trainer import seam as hooks
from mlx_dataprep.trainer.guard import Guard, Refused
from mlx_dataprep.trainer.job import Job


def token_rows(rows, masks):
    np.save("train.ids.npy", np.concatenate(rows).astype(np.uint32))
    np.save("train.trained.npy", np.concatenate(masks).astype(bool))
    np.save("train.bounds.npy", np.cumsum([0, *map(len, rows)]))
    return exact.TokenRows(Path(), "train")


def random_rows(lengths):
    random = np.random.default_rng(0)
    return [random.integers(1, 256, length) for length in lengths], [random.random(length) < 0.5 for length in lengths]


class Group:
    def __init__(self, rank, size):
        self.rank, self.size = lambda: rank, lambda: size


@pytest.mark.parametrize("group", [None, Group(0, 2), Group(1, 2)])
@pytest.mark.parity
def test_batches_are_the_stock_ones_with_a_mask(group):
    rows, masks = random_rows([70, 5, 33, 12, 32, 9, 40, 3, 100, 64, 7, 7, 20])
    stock = TextDataset([{"text": row.tolist()} for row in rows], None)
    stock.process = lambda row: (row["text"], 0)
    options = {"batch_size": 4, "max_seq_length": 80, "seed": 3, "comm_group": group}
    theirs = [tokens.tolist() for tokens, _ in trainer.iterate_batches(CacheDataset(stock), **options)]
    dataset = token_rows(rows, masks)
    ours = [(tokens.tolist(), trained.tolist()) for tokens, trained in exact.iterate_batches(dataset, **options)]
    assert isinstance(dataset.ids, np.memmap)
    assert [tokens for tokens, _ in ours] == theirs
    mask_of = {tuple(row[:80]): mask[:80].tolist() for row, mask in zip(rows, masks, strict=True)}
    for batch in ours:
        for tokens, trained in zip(*batch, strict=True):
            real = tuple(token for token in tokens if token)
            assert trained == mask_of[real] + [False] * (len(tokens) - len(real))


@pytest.mark.parity
def test_the_loss_equals_an_independent_calculation(model):
    network, _ = mlx_lm.load(str(model))
    rows, masks = random_rows([9, 30, 17, 50])
    costs = []
    for row, mask in zip(rows, masks, strict=True):
        logits = np.array(network(mx.array(row[None])), np.float64)[0]
        for place in range(1, min(len(row), 40)):
            if mask[place]:
                costs.append(np.log(np.exp(logits[place - 1]).sum()) - logits[place - 1, row[place]])
    (batch,) = exact.iterate_batches(token_rows(rows, masks), batch_size=4, max_seq_length=40)
    loss, count = exact.loss(network, *batch)
    assert (loss.item(), count.item()) == (pytest.approx(np.mean(costs), rel=1e-5), len(costs))
    assert exact.loss(network, batch[0], mx.zeros_like(batch[1]))[0].item() == 0


def job(**options):
    return Job(Trainer(max_seq_length=80), "", "model", None, exact=True, report_file="report.json", **options)


@pytest.mark.parametrize("ranks", [1, 2])
def test_token_batches_train_each_row_once_a_pass_in_an_order_that_follows_the_seed(ranks):
    rows, masks = random_rows([70, 5, 33, 12, 32, 9, 40, 3, 100, 64, 7, 7, 20, 31, 30])
    batcher = exact.Batcher(token_rows(rows, masks), job(batch_tokens=100, ranks=ranks), lean=False)

    def lines(seed, skipped_passes=0):
        found = []
        for rank in range(ranks):
            np.random.seed(seed)
            batches = batcher(loop=True, comm_group=Group(rank, ranks))
            for tokens, trained in islice(batches, skipped_passes * len(batcher), (skipped_passes + 1) * len(batcher)):
                assert tokens.size <= 100
                found += [
                    (t[t > 0].tolist(), m.nonzero()[0].tolist())
                    for t, m in zip(*map(np.array, (tokens, trained)), strict=True)
                ]
        return [line for line in found if line != ([], [])]

    expected = [(row[:80].tolist(), mask[:80].nonzero()[0].tolist()) for row, mask in zip(rows, masks, strict=True)]
    assert sorted(lines(0)) == sorted(lines(0, skipped_passes=1)) == sorted(expected)
    assert lines(0, skipped_passes=1) != lines(0) == lines(0) != lines(1)


@pytest.mark.parametrize("batch_tokens", [None, 100])
def test_lean_batches_give_the_full_loss_and_add_no_compiled_shape(model, batch_tokens):
    network, _ = mlx_lm.load(str(model))
    rows = token_rows(*random_rows([70, 5, 33, 12, 32, 9, 30, 3, 10, 31, 7, 7]))
    passes = []
    for lean in (False, True):
        np.random.seed(0)
        batcher = exact.Batcher(rows, job(batch_tokens=batch_tokens), lean=lean)
        passes.append(list(islice(batcher(loop=True, comm_group=None), len(batcher))))
    for full, lean in zip(*passes, strict=True):
        assert hooks.lean_loss.loss(network, *lean)[0].item() == pytest.approx(exact.loss(network, *full)[0].item())
    assert len({(tokens.shape, positions.shape) for tokens, positions in passes[1]}) == len(
        {t.shape for t, _ in passes[0]}
    )


def test_a_lean_loss_that_differs_on_the_device_is_not_used(model, capsys):
    """A head that mixes positions gives other logits for a chunk than for the whole row."""
    network, _ = mlx_lm.load(str(model))

    class Mixing(type(network)):
        def __call__(self, tokens):
            return self.lm_head(self.model(tokens).cumsum(axis=1))

    object.__setattr__(network, "__class__", Mixing)
    objective = hooks._Objective(job(loss="auto"), guard := Guard(job()))
    objective.choose_loss(network)
    assert (objective.loss, guard.report.loss) == (exact.loss, "full")
    assert "The lean loss is not used: it" in capsys.readouterr().out
    with pytest.raises(Refused, match="Use --loss full"):
        hooks._Objective(job(loss="lean"), None).choose_loss(network)


def answer(model, adapter, question):
    network, tokenizer = mlx_lm.load(str(model), adapter_path=adapter)
    prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True)
    return mlx_lm.generate(network, tokenizer, prompt, max_tokens=8)


def test_an_answer_in_a_first_turn_is_learnt_only_with_the_exact_mask(model):
    write_data(Path("data"), train=[chat("amber?", "otter pearl", f"{n} {words(2, n)}", "zinc") for n in range(8)])
    settings = {"fine_tune_type": "full", "iters": 60, "batch_size": 1, "learning_rate": 5e-3}
    launched(model, train_on="assistant", adapter_path="exact", **settings)
    launched(model, mask_prompt=True, adapter_path="stock", **settings)
    assert answer(model, "exact", "amber?") == "otter pearl"
    assert "otter" not in answer(model, "stock", "amber?")


@pytest.mark.slow
def test_a_dora_adapter_is_tested_and_fuses(model):
    """The valid and test rows are scored by the same mask, and the trial changes nothing."""
    write_data(Path("data"), train=chats(8), valid=chats(4, 50), test=chats(4, 70))
    flags = ["--fine-tune-type", "dora", "--grad-checkpoint", "--iters", 4, "--learning-rate", 1e-3, "--trial"]
    train(model, "data", "--train-on", "last", "--train", "--test", *flags)
    record = read_record("adapters")
    fused = run([SCRIPTS / "mlx_lm.fuse", "--model", model, "--adapter-path", "adapters", "--save-path", "fused"])
    assert fused.returncode == 0, fused.stderr
    (batch,) = exact.iterate_batches(exact.TokenRows(Path(record["settings"]["data"]), "test"), 4, 2048)
    assert exact.loss(mlx_lm.load("fused")[0], *batch)[0].item() == pytest.approx(record["test_loss"], rel=1e-4)
    assert exact.loss(mlx_lm.load(str(model))[0], *batch)[0].item() > record["test_loss"] + 0.05
