"""Our settings against the installed mlx_lm.lora: a new flag, choice or default fails here."""

from dataclasses import asdict
from typing import get_args

import pytest
from mlx_lm import lora

from mlx_dataprep.settings.fields import about, base_type
from mlx_dataprep.settings.merge import TRAINER_FIELDS, flag_name
from mlx_dataprep.settings.trainer import Trainer

pytestmark = pytest.mark.parity
ACTIONS = {action.dest: action for action in lora.build_parser()._actions if action.dest != "help"}


def test_the_same_flags_exist():
    ours = {flag_name(name) for name, declared in TRAINER_FIELDS.items() if about(declared).flag}
    assert {flag for action in ACTIONS.values() for flag in action.option_strings} == ours | {"-c", "--config"}


@pytest.mark.parametrize("name", sorted(ACTIONS.keys() - {"config"}))
def test_a_flag_takes_the_same_values(name):
    action, declared = ACTIONS[name], TRAINER_FIELDS[name]
    if action.choices:
        assert set(get_args(base_type(declared))) == set(action.choices)
    elif not about(declared).size:
        assert base_type(declared) is (bool if action.nargs == 0 else action.type)
    assert action.default in (None, declared.default)


def test_the_defaults_are_the_same_but_for_data_and_model():
    theirs = lora.CONFIG_DEFAULTS | {"model": None, "data": None}
    ours = asdict(Trainer()) | {"config": None}
    assert {name: ours.get(name, "missing") for name in theirs} == theirs
