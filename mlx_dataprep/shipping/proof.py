"""Decides whether a shipped model is the adapter: by its prompts, their tokens, its log-probabilities and its stops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from mlx_dataprep.findings import plural
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.locate import function_of
from mlx_dataprep.shipping.agreement import Agreement
from mlx_dataprep.shipping.chat import ChatSetup
from mlx_dataprep.shipping.readings import LogProbs, ProofRow, Runtime

MismatchCause = Literal[
    "another-base",
    "unreadable",
    "wrong-prompt",
    "wrong-tokens",
    "no-stop",
    "lost-adapter",
    "wrong-weights",
    "too-coarse",
]

WELL_KEPT = 0.9
_LEAST_KEPT = 0.5
_QUANTIZED_SHARE = 0.3  # of the adapter's effect, which rounding the tuned weights may add to the gap
_MOST_LOSS_ADDED = 0.5  # beyond half of the gain; rounding that costs more has broken the model
_NEAR = 0.25  # two runtimes with the same unquantized weights are usually nearer than this
_FAR = 1.0  # probabilities that are this far apart differ nearly threefold
_SURE = np.log(0.8)


class Mismatch(NamedTuple):
    cause: MismatchCause
    message: str
    hint: str = ""


class Precision(NamedTuple):
    """How finely an export stores the tuned weights."""

    name: str
    bits: int
    is_quantized: bool = False


class Expected(NamedTuple):
    """The base model and the adapter, as MLX runs them."""

    rows: list[ProofRow]
    chat: ChatSetup
    base: LogProbs
    adapter: LogProbs
    is_quantized: bool  # the base model
    is_supervised: bool  # a preference run need not lower the loss


class Stopping(NamedTuple):
    """Of the rows' answers, those after which each model's likeliest token is a stop token."""

    answers: int
    adapter: int
    shipped: int


@dataclass(frozen=True)
class Proof:
    runtime: str  # what judged
    rows: int = 0
    prompts: int = 0  # those whose text and tokens are the run's
    agreement: Agreement | None = None
    allowed: float | None = None  # the largest gap that passes
    stopping: Stopping | None = None
    mismatches: list[Mismatch] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def keeps_gain(self) -> bool:
        """Whether it passed so well that a finer precision is not worth trying."""
        if self.mismatches or not (found := self.agreement):
            return False
        if not found.has_effect:
            return True
        loses_gain = found.loss_added > (1 - WELL_KEPT) * found.gain + 0.1 * found.effect / np.sqrt(found.positions)
        return (found.kept >= WELL_KEPT and not loses_gain) or found.gap <= found.rounding

    @property
    def may_be_rounding(self) -> bool:
        """Whether a finer precision could cure all that is wrong."""
        return all(each.cause in ("lost-adapter", "wrong-weights", "too-coarse") for each in self.mismatches)


def prove(expected: Expected, runtime: Runtime, name: str, control: LogProbs | None, precision: Precision) -> Proof:
    """Compare `runtime` with the adapter. Without a `control`, the export leaves the base model as it is."""
    rows, warnings = expected.rows, list[str]()
    faults = [_prompt_mismatch(row, expected.chat, runtime) for row in rows]
    mismatches = _first_prompt_mismatch(expected, runtime, faults, warnings)
    if missed := [text for text, id in _stops_used(expected).items() if not runtime.stops_at(id)]:
        mismatches.append(Mismatch("no-stop", f"It does not stop at {missed[0]}, which ends the run's answers."))
    proof = prove_weights(expected, runtime.read(rows), name, control, precision)
    mismatches, warnings = mismatches + proof.mismatches, warnings + proof.warnings
    return replace(proof, prompts=faults.count(None), mismatches=mismatches, warnings=warnings)


def prove_weights(
    expected: Expected, shipped: LogProbs, name: str, control: LogProbs | None, precision: Precision
) -> Proof:
    """The part of the proof that needs no tokenizer. `eval --fused` is judged by it too."""
    rows, mismatches, warnings = expected.rows, list[Mismatch](), list[str]()
    if not shipped.is_finite:
        return Proof(name, len(rows), mismatches=[Mismatch("wrong-weights", "Its log-probabilities are not numbers.")])

    found = Agreement.of(rows, expected.base, expected.adapter, control or expected.base, shipped)
    # The adapter meets other weights if the export rounds them, and also if it undoes the base's own rounding.
    is_exact = not (precision.is_quantized or (control and expected.is_quantized))
    allowed = _allowed_gap(found, precision, is_exact=is_exact)
    stopping, unstopped = _stopping(expected, shipped)
    if fault := _weights_mismatch(found, allowed, precision, is_exact=is_exact):
        mismatches.append(fault)
    elif expected.is_supervised and precision.is_quantized and _loses_half_the_gain(found):
        losses = "{shipped:.3f}; the adapter's is {adapter:.3f} and the base model's {base:.3f}".format(**found.losses)
        message = f"At {precision.name} it keeps under half of the adapter's gain: its loss is {losses}."
        mismatches.append(Mismatch("too-coarse", message))
    elif unstopped > stopping.adapter / 4:
        message = f"It goes on after {plural(unstopped, 'answer')} of {stopping.adapter} at which the adapter stops."
        mismatches.append(Mismatch("too-coarse" if precision.is_quantized else "wrong-weights", message))
    else:
        warnings += _doubts(found, precision, is_exact=is_exact)
    return Proof(name, len(rows), 0, found, allowed, stopping, mismatches, warnings)


def _prompt_mismatch(row: ProofRow, chat: ChatSetup, runtime: Runtime) -> Mismatch | None:
    engine = chat.engine
    if row.messages:
        sent = chat.as_sent(row.messages)
        wanted = engine.render(chat.as_trained(sent), row.tools, prompt=True)
        try:
            text, ids = runtime.prompt(sent, row.tools)
        except RenderError as error:
            return Mismatch("wrong-prompt", f"{row.place}: its template refuses this row ({error}).")
        # A runtime may leave the start token out of the text, and add it to the tokens.
        if wanted not in (text, f"{engine.tokenizer.bos_token}{text}"):
            at = _first_difference(wanted, text)
            return Mismatch("wrong-prompt", f"{row.place}: its prompt differs from the run's at character {at:,}.")
    else:
        wanted = engine.decode([id for id in row.ids if id != engine.info.bos_id])
        ids = runtime.encode(wanted)
    if ids == (own := engine.encode(wanted)):
        return None
    at = _first_difference(own, ids)
    return Mismatch("wrong-tokens", f"{row.place}: it splits the same text into other tokens, from token {at:,} on.")


def _first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    """Counted from 1."""
    pairs = enumerate(zip(one, other, strict=False), 1)
    return next((number for number, (a, b) in pairs if a != b), min(len(one), len(other)) + 1)


def _first_prompt_mismatch(
    expected: Expected, runtime: Runtime, faults: list[Mismatch | None], warnings: list[str]
) -> list[Mismatch]:
    """A server may respell tools and calls before its template sees them. No export can change that."""
    for row, fault in zip(expected.rows, faults, strict=True):
        if fault is None:
            continue
        has_tools = row.tools or any(message.get("tool_calls") for message in row.messages)
        if not (runtime.respells_tools and has_tools and fault.cause == "wrong-prompt"):
            return [fault]
        if _loses_tools(row, expected.chat, runtime):
            return [Mismatch("wrong-prompt", f"{row.place}: its prompt leaves out or refuses this row's tools.")]
        question = ProofRow(row.place, [{"role": "user", "content": "Hello"}], None, [], [])
        if plain := _prompt_mismatch(question, expected.chat, runtime):
            return [plain]
        if not warnings:
            warnings.append(
                f"{fault.message} Prompts without tools are the run's, so the server spells tools or calls its own "
                "way; for one, it gives a tool without a description an empty one. "
                "Measure the calls with 'mlx-dataprep eval --endpoint'."
            )
    return []


def _loses_tools(row: ProofRow, chat: ChatSetup, runtime: Runtime) -> bool:
    """However they are spelled, a model cannot call tools that its prompt does not name."""
    sent = chat.as_sent(row.messages)
    wanted = chat.engine.render(chat.as_trained(sent), row.tools, prompt=True)
    try:
        text, _ = runtime.prompt(sent, row.tools)
    except RenderError:
        return True
    names = (str(function_of(tool).get("name")) for tool in row.tools or ())
    return any(name in wanted and name not in text for name in names)


def _stops_used(expected: Expected) -> dict[str, int]:
    """The stop tokens that end an answer, and those that the adapter finds likeliest anywhere."""
    used = {*list(expected.chat.stops.values())[:1], *expected.adapter.ids[:, 0].tolist()}
    return {text: id for text, id in expected.chat.stops.items() if id in used}


def _stopping(expected: Expected, shipped: LogProbs) -> tuple[Stopping, int]:
    """Also count the answers at which the adapter is sure to stop, and the shipped model goes on."""
    ends = np.array([position.is_end for row in expected.rows for position in row.positions])
    stops = list(expected.chat.stops.values())
    own, other = (np.isin(each.ids[ends, 0], stops) for each in (expected.adapter, shipped))
    unstopped = own & ~other & (expected.adapter.logprobs[ends, 0] >= _SURE)
    return Stopping(int(ends.sum()), int(own.sum()), int(other.sum())), int(unstopped.sum())


def _allowed_gap(found: Agreement, precision: Precision, *, is_exact: bool) -> float:
    """Twice the control's own gap, a share of the adapter's effect, and the rounding of the tuned weights' type.

    Rounding also disturbs what the adapter's layers are given, so the share grows with it.
    """
    share = min(0.01 + found.rounding, _QUANTIZED_SHARE) if is_exact else _QUANTIZED_SHARE
    return 2 * found.rounding + share * found.effect + (0.005 if precision.bits == 32 else 0.05)


def _weights_mismatch(found: Agreement, allowed: float, precision: Precision, *, is_exact: bool) -> Mismatch | None:
    cause: MismatchCause = "too-coarse" if precision.is_quantized else "wrong-weights"
    at = f"At {precision.name}"
    if is_exact and found.rounding > _FAR:
        return Mismatch("another-base", _base_gap(found))
    if found.has_effect:
        if found.change < 1e-6:
            return Mismatch("lost-adapter", f"{at} it answers exactly as the model without the adapter.")
        leeway = 1 - WELL_KEPT + 2 * found.kept_error + min(found.rounding / found.effect, 0.4)
        if abs(found.kept - 1) > (leeway if is_exact else 1 - _LEAST_KEPT):
            is_lost = found.kept < _LEAST_KEPT and not precision.is_quantized
            message = f"{at} it shows {max(found.kept, 0):.0%} of the adapter's effect."
            return Mismatch("lost-adapter" if is_lost else cause, message)
    if precision.is_quantized and found.gap > _FAR and found.kept < WELL_KEPT and found.loss_added > 0:
        harm = f"{found.gap:.3f} from the adapter's, and it keeps {max(found.kept, 0):.0%} of its effect"
        return Mismatch(cause, f"{at} its log-probabilities are {harm}.")
    if found.gap > allowed:
        gaps = f"{found.gap:.3f} from the adapter's, and rounding explains {allowed:.3f}"
        return Mismatch(cause, f"{at} its log-probabilities are {gaps}.")
    if found.loss_added > found.gain / 2 + _MOST_LOSS_ADDED:
        losses = f"{found.losses['shipped']:.2f}, and the adapter's is {found.losses['adapter']:.2f}"
        return Mismatch(cause, f"{at} its loss is {losses}.")
    return None


def _loses_half_the_gain(found: Agreement) -> bool:
    """Beyond chance. The adapter may be all there, and rounding the other weights cost most of what it gained."""
    chance = 2 * found.gap / found.positions**0.5
    return found.gain > chance and found.loss_added > (1 - _LEAST_KEPT) * found.gain + chance


def _doubts(found: Agreement, precision: Precision, *, is_exact: bool) -> Iterator[str]:
    if is_exact and found.rounding > _NEAR:
        yield f"{_base_gap(found)} The runtimes compute this model differently, so measure it where it will run."
    if not found.has_effect or found.kept - 2 * found.kept_error < _LEAST_KEPT / 2:
        yield "On these rows the adapter changes the model no more than rounding does, so losing it would not show."
    elif precision.is_quantized and found.kept < WELL_KEPT and found.gap > found.rounding:
        yield f"At {precision.name} it keeps only {found.kept:.0%} of the adapter's effect. A finer one keeps more."


def _base_gap(found: Agreement) -> str:
    return f"Even without the adapter, its log-probabilities are {found.rounding:.3f} from the base model's."
