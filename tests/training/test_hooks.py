import json
from pathlib import Path

import pytest
from runs import run
from support import chats, write_data

from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.trainer.job import Job, encode
from mlx_dataprep.training.commands import PYTHON

# The real functions still run; this notes what they are given.
SPY = """
import json, sys
from mlx_lm import lora
from mlx_lm.tuner import trainer
from mlx_dataprep.trainer.seam import run_trainer
from mlx_dataprep.trainer.job import Job, decode

seen, load, clear = {"thresholds": []}, lora.load, trainer._clear_cache
lora.load = lambda path, **options: seen.update(options) or load(path, **options)
trainer._clear_cache = lambda threshold: seen["thresholds"].append(threshold) or clear(threshold)
run_trainer(decode(sys.argv[1], Job), None)
print(json.dumps(seen))
"""


@pytest.mark.parity
def test_settings_that_mlx_lm_loses_reach_it(model):
    write_data(Path("data"), train=chats(4), valid=chats(4, 50), test=chats(4, 70))
    settings = {"train": True, "test": True, "trust_remote_code": True, "clear_cache_threshold": 12345}
    trainer = Trainer(model=str(model), data="data", num_layers=2, iters=1, **settings)
    done = run([*PYTHON, "-c", SPY, encode(Job(trainer, "", "model", None))])
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["trust_remote_code"] is True
    assert seen["thresholds"] == [12345] * 3  # validation, the step, and the test
