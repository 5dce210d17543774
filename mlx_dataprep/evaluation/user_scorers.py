"""Makes a scorer of the user's own function."""

import inspect
import math
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import UsageError, did_you_mean, first_line
from mlx_dataprep.evaluation.answers import StoredAnswer
from mlx_dataprep.evaluation.held_out import Place
from mlx_dataprep.evaluation.samples import Prompt
from mlx_dataprep.evaluation.scorers import Scorer
from mlx_dataprep.findings import place

_PARAMETERS = ("answer", "reference", "prompt", "messages", "calls")
_EXAMPLE = "def score(answer, reference): return answer == reference"


def load_function(named: str | Callable[..., Any]) -> Callable[..., Any]:
    """Run the file of `FILE.py:FUNCTION`, and return that function. Its parameters must be ones that can be filled."""
    function = _from_file(named) if isinstance(named, str) else named
    _parameters(function)
    return function


def user_scorer(function: Callable[..., Any], place_of: Callable[[int], Place]) -> Scorer:
    """The metric has the function's name. `place_of` finds a row in the user's files, for errors."""
    name, parameters = _name(function), _parameters(function)

    def score(prompt: Prompt, answer: StoredAnswer) -> float | None:
        asked = prompt.messages[-1].get("content") if prompt.messages else None
        calls = [call._asdict() for call in answer.calls]
        values = dict(zip(_PARAMETERS, (answer.said, prompt.expected, asked, prompt.messages, calls), strict=True))
        failed = f"--scorer {name}, at {place(*place_of(prompt.row))},"
        try:
            with redirect_stdout(sys.stderr):
                result = function(**{own: values[meant] for own, meant in parameters.items()})
        except (Exception, SystemExit) as error:
            raise UsageError(f"{failed} raised {_described(error)}. Make it handle any answer.") from None
        if result is not None and not (hasattr(result, "__float__") and math.isfinite(result)):
            raise UsageError(f"{failed} returned {result!r:.40}. Return a finite number, True, False or None.")
        return None if result is None else float(result)

    return Scorer(name, score, better=0)


def _from_file(named: str) -> Callable[..., Any]:
    file, _, name = named.rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(f"--scorer takes FILE.py:FUNCTION, not {named!r}. The file has a function like: {_EXAMPLE}")
    path = Path(os.path.expanduser(file))
    if not path.is_file():
        raise UsageError(f"There is no file {file}. Correct --scorer.")
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours
    try:
        with redirect_stdout(sys.stderr):
            found = {key: each for key, each in runpy.run_path(str(path)).items() if callable(each)}
    except (Exception, SystemExit) as error:
        raise UsageError(f"--scorer {file} raised {_described(error)}. Correct it.") from None
    if name not in found:
        raise UsageError(f"{file} has no function {name}.{did_you_mean(name, found)} Correct --scorer.")
    return found[name]


def _parameters(function: Callable[..., Any]) -> dict[str, str]:
    """Each parameter with what it gets: the value of its name, or else the next one that no other parameter names."""
    every = inspect.signature(function).parameters.values()
    own = [each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    named = {each.name: each.name for each in own if each.name in _PARAMETERS}
    others = [each.name for each in own if each.name not in named and each.default is each.empty]
    free = [name for name in _PARAMETERS[:3] if name not in named]
    if len(others) > len(free) or not (named or others):
        raise UsageError(f"The parameters of --scorer {_name(function)} may be {', '.join(_PARAMETERS)}: {_EXAMPLE}")
    return named | dict(zip(others, free, strict=False))


def _name(function: Callable[..., Any]) -> str:
    return name if (name := getattr(function, "__name__", "")).isidentifier() else "score"


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error, 160).rstrip('.')}"
