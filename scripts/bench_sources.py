"""Measures the peak memory and CPU time of `convert` for each kind of source, at a usual size and ten times that.

    python scripts/bench_sources.py [--rows 10000] [CONTAINER...]

Each row is a question and an answer, about 1 KB together. A document is ten such rows.
"""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import psutil

Rows = Iterator[dict[str, str]]
SCHEMAS = "http://schemas.openxmlformats.org"


def make_rows(count: int) -> Rows:
    pick = random.Random(0)
    words = ["".join(pick.choices("abcdefghijklmnopqrstuvwxyz", k=pick.randint(2, 9))) for _ in range(5000)]
    for _ in range(count):
        yield {"question": " ".join(pick.choices(words, k=30)), "answer": " ".join(pick.choices(words, k=120))}


def text_file(each: Callable[[dict[str, str]], str], start: str = "", end: str = "") -> Callable[[Path, Rows], None]:
    def write(path: Path, rows: Rows) -> None:
        with path.open("w") as stream:
            stream.write(start)
            stream.writelines(map(each, rows))
            stream.write(end)

    return write


def write_csv(path: Path, rows: Rows) -> None:
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, ["question", "answer"])
        writer.writeheader()
        writer.writerows(rows)


def write_documents(path: Path, rows: Rows) -> None:
    path.mkdir()
    for number, row in enumerate(rows):
        with (path / f"{number // 10}.md").open("a") as stream:
            stream.write(f"# {row['question']}\n\n{row['answer']}\n\n")


def write_xlsx(path: Path, rows: Rows) -> None:
    main, links = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main"', f"{SCHEMAS}/officeDocument/2006/relationships"
    link = f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships"><Relationship Id="r" Type="{links}/%s" Target="%s"/></Relationships>'  # noqa: E501
    row = "<row>" + '<c t="inlineStr"><is><t>%s</t></is></c>' * 2 + "</row>"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("_rels/.rels", link % ("officeDocument", "xl/workbook.xml"))
        archive.writestr("xl/_rels/workbook.xml.rels", link % ("worksheet", "worksheets/1.xml"))
        sheets = '<sheets><sheet name="Rows" sheetId="1" r:id="r"/></sheets>'
        archive.writestr("xl/workbook.xml", f'<workbook {main} xmlns:r="{links}">{sheets}</workbook>')
        with archive.open("xl/worksheets/1.xml", "w") as sheet:
            sheet.write(f"<worksheet {main}><sheetData>{row % ('question', 'answer')}".encode())
            sheet.writelines((row % tuple(each.values())).encode() for each in rows)
            sheet.write(b"</sheetData></worksheet>")


def posts(rows: Rows) -> Iterator[tuple[datetime, str, str]]:
    """One endless chat, with a pause after every third answer."""
    for number, row in enumerate(rows):
        time = datetime(2000, 1, 1) + timedelta(hours=7 * (number // 3), minutes=number % 3)
        yield from ((time, "Bo", row["question"]), (time, "Ann", row["answer"]))


def write_whatsapp(path: Path, rows: Rows) -> None:
    with path.open("w") as stream:
        stream.writelines(f"{time:%d/%m/%Y, %H:%M} - {who}: {text}\n" for time, who, text in posts(rows))


def write_telegram(path: Path, rows: Rows) -> None:
    with path.open("w") as stream:
        stream.write('{"type": "personal_chat", "id": 1, "messages": [')
        for number, (time, who, text) in enumerate(posts(rows)):
            message = {"id": number, "type": "message", "date": time.isoformat(), "from": who, "text": text}
            stream.write("," * bool(number) + json.dumps(message, indent=1))
        stream.write("]}")


def write_chatgpt(path: Path, rows: Rows) -> None:
    """An archive with one JSON array on one line."""
    archive = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("conversations.json", "w") as stream:
        for number, row in enumerate(rows):
            turns = (("question", None, "user"), ("answer", "question", "assistant"))
            nodes = {
                key: {"parent": parent, "message": {"author": {"role": role}, "content": {"parts": [row[key]]}}}
                for key, parent, role in turns
            }
            stream.write((b"," if number else b"[") + json.dumps({"mapping": nodes, "current_node": "answer"}).encode())
        stream.write(b"]")


def write_batch(path: Path, rows: Rows) -> None:
    path.mkdir()
    with (path / "requests.jsonl").open("w") as requests, (path / "results.jsonl").open("w") as results:
        for number, row in enumerate(rows):
            body = {"choices": [{"message": {"content": row["answer"]}}]}
            print(json.dumps({"custom_id": str(number), "body": {"input": row["question"]}}), file=requests)
            print(json.dumps({"custom_id": str(number), "response": {"body": body}}), file=results)


def write_transcript(path: Path, rows: Rows) -> None:
    """Tickets of four messages, whose halves lie a thousand tickets apart."""
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["Ticket", "Author", "Sent", "Body"])
        for number, (time, who, text) in enumerate(posts(rows)):
            writer.writerow([f"{number // 4000}-{number // 2 % 1000}", who, time, text])


FLAGS = dict.fromkeys(("whatsapp.txt", "telegram.json"), ("--map", "assistant=Ann"))
FLAGS["transcript.csv"] = ("--type", "transcript", "--map", "order=Sent,user=Bo,assistant=Ann")
WRITERS = {
    "lines.jsonl": text_file(lambda row: json.dumps(row) + "\n"),
    "together.jsonl": text_file(json.dumps),
    "fenced.json": text_file(lambda row: json.dumps(row, indent=1) + ",\n", "```json\n[\n", "]\n```\n"),
    "python.jsonl": text_file(lambda row: f"{row}\n"),
    "table.csv": write_csv,
    "documents": write_documents,
    "workbook.xlsx": write_xlsx,
    "chatgpt.zip": write_chatgpt,
    "batch": write_batch,
    "whatsapp.txt": write_whatsapp,
    "telegram.json": write_telegram,
    "transcript.csv": write_transcript,
}


def convert(source: Path, out: Path) -> tuple[float, int]:
    """The command's CPU seconds, and the peak of its processes' resident memory together."""
    before, peak = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    command = [sys.executable, "-m", "mlx_dataprep", "convert", str(source), "--out", str(out)]
    command += FLAGS.get(source.name, ())
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            process.wait(0.05)
    if not out.exists():
        sys.exit(f"{source.name} was not converted.")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("containers", nargs="*", metavar="CONTAINER", help=", ".join(WRITERS))
    parser.add_argument("--rows", type=int, default=10_000)
    arguments = parser.parse_args()
    for name in arguments.containers or WRITERS:
        for count in (arguments.rows, 10 * arguments.rows):
            with tempfile.TemporaryDirectory() as scratch:
                WRITERS[name](Path(scratch, name), make_rows(count))
                seconds, peak = convert(Path(scratch, name), Path(scratch, "out.jsonl"))
            print(f"{name}, {count:,} rows: {seconds:.1f} s of CPU, {peak / 10**6:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
