"""The result of `ship` as terminal text."""

from collections.abc import Iterator

from mlx_dataprep.findings import plural, size_text
from mlx_dataprep.reports.text import one_line, paint, paragraphs, shell_line
from mlx_dataprep.shipping.proof import Proof
from mlx_dataprep.shipping.shipment import Shipment


def shipment_text(result: Shipment, colour: bool = False) -> str:
    sections = [[f"{label:<11}{text}" for label, text in _facts(result)], result.notes]
    blocks = paragraphs(sections)
    blocks += [f"{paint('warning', 'yellow', colour)} {one_line(text)}" for text in result.warnings]
    for cause, message, hint in result.failures:
        lines = [f"{paint('error', 'red', colour)} {cause}", f"  {one_line(message)}"]
        blocks.append("\n".join([*lines, f"  hint: {one_line(hint)}"] if hint else lines))
    if not result.ok:
        verdict = "FAILED: it would not be the model that was trained, so nothing was written."
        return "\n\n".join([*blocks, paint(verdict, "red", colour)])
    size = f"{plural(len(result.files), 'file')}, {size_text(sum(result.files.values()))}"
    verdict = paint(one_line(f"PASSED: {result.path} matches the adapter ({size}, id {result.id})."), "green", colour)
    return "\n\n".join([*blocks, "\n".join([verdict, "Next:", *(f"  {shell_line(c)}" for c in result.next_commands)])])


def _facts(result: Shipment) -> Iterator[tuple[str, str]]:
    model, proof = result.model, result.proof
    yield "Model", model["id"] + (f" ({model['revision'][:12]})" if model["revision"] else "")
    yield "Adapter", result.adapter_path
    yield "Format", f"{result.format}, with the tuned weights at {result.precision}"
    if result.rejected:
        yield "Too coarse", ", ".join(f"{name}{_kept(each)}" for name, each in result.rejected.items())
    yield "Judged by", proof.runtime
    if proof.rows:
        yield "Prompts", f"{proof.prompts:,} of {proof.rows:,} have the run's text and tokens"
    if found := proof.agreement:
        yield "Log-probs", f"{found.gap:.3f} from the adapter's on {plural(found.positions, 'token')}{_kept(proof)}"
        rounding = f"rounding alone by {found.rounding:.3f}; {proof.allowed:.3f} is allowed"
        yield "", f"the adapter moves them by {found.effect:.3f}, {rounding}"
        yield "Loss", ", ".join(f"{name} {loss:.3f}" for name, loss in found.losses.items())
    if (stops := proof.stopping) and stops.answers:
        yield (
            "Stops",
            f"after {stops.shipped:,} of {plural(stops.answers, 'answer')}; the adapter after {stops.adapter:,}",
        )


def _kept(proof: Proof) -> str:
    found = proof.agreement
    return f" ({max(found.kept, 0):.0%} of its effect kept)" if found and found.has_effect else ""
