"""Times `mlx-dataprep check --exclude` beside the plain check, for the figure in docs/reference/selection.md.

    python scripts/bench_exclude.py TEXT_FILE [--megabytes 100] [--prompts 10000] [--model MODEL]

Rows and prompts are random words of TEXT_FILE, so both have one vocabulary. One prompt in a hundred is planted in the
data, in capitals and behind a prefix. Each figure is the least CPU time of a whole cold run with its workers.
"""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def write_files(folder: Path, words: list[str], megabytes: int, count: int) -> int:
    """Returns how many prompts are planted."""
    generator = random.Random(0)

    def text(least: int, most: int) -> str:
        return " ".join(generator.choices(words, k=generator.randint(least, most)))

    prompts = [f"{text(10, 60)}?" for _ in range(count)]
    with (folder / "benchmark.jsonl").open("w") as stream:
        stream.writelines(json.dumps({"question": each, "answer": text(1, 9)}) + "\n" for each in prompts)
    waiting = [f"Solve this.\n\n{each.upper()}" for each in prompts[::100]]
    planted = len(waiting)
    with (folder / "train.jsonl").open("w") as stream:
        size = 0
        while size < megabytes * 10**6 or waiting:
            question = waiting.pop() if waiting and generator.random() < 0.001 else f"{text(10, 60)}?"
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": text(20, 120)}]
            size += stream.write(json.dumps({"messages": turns}) + "\n")
    return planted


def run(folder: Path, flags: list[str]) -> tuple[float, int]:
    """The CPU seconds of a check, and the overlaps that it finds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "mlx_dataprep", "check", str(folder / "train.jsonl"), "--json", "--no-cache"]
    report = json.loads(subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=False).stdout)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, report["counts"].get("excluded-overlap", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--prompts", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--model")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = re.findall(r"\b[A-Za-z]+\b|\b\d{1,3}\b", given.text.read_text("utf-8"))
        planted = write_files(folder, words, given.megabytes, given.prompts)
        common = ["--model", given.model, "--train-on", "assistant"] if given.model else []
        exclude = ["--exclude", str(folder / "benchmark.jsonl")]
        cases = {
            "plain": [],
            "--exclude --drop": [*exclude, "--drop", "excluded-overlap"],
            "--exclude, failing": exclude,
        }
        plain = 0.0
        for label, flags in cases.items():
            seconds, found = min(run(folder, [*common, *flags]) for _ in range(given.repeats))
            plain = plain or seconds
            print(
                f"{label:<20}{seconds:6.2f} s CPU  {seconds / plain:.2f} times  {found} of {planted} planted rows found"
            )


if __name__ == "__main__":
    main()
