"""Faults in a file's bytes. The readers in `sources` find them while they parse."""

from mlx_dataprep.findings import Remedy
from mlx_dataprep.rules.registry import Level, Reads, declare

_ROW = b'{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": %b}]%b}'

declare(
    "invalid-json",
    Reads.BYTES,
    Level.FATAL,
    finds="A line that is not one JSON value.",
    harm="The trainer stops on it while loading, without saying which line.",
    hint="Fix the line, or leave it out with --drop invalid-json.",
    example=b'{"messages": [',
)
declare(
    "duplicate-key",
    Reads.BYTES,
    Level.ERROR,
    finds="An object that has the same key twice.",
    harm="Only the last value is read, so half of the row may vanish.",
    hint="Remove one of the two keys, or use --drop duplicate-key.",
    example=_ROW % (b'"Hello", "content": "Bye"', b""),
)
declare(
    "nonstandard-constant",
    Reads.BYTES,
    Level.ERROR,
    finds="NaN, Infinity, or a number too large for a float.",
    harm="These are not JSON. They usually stand for a missing cell, and other tools refuse the file.",
    hint="Write null or a real value, or use --drop nonstandard-constant.",
    example=_ROW % (b'"Hello"', b', "score": NaN'),
)
declare(
    "invalid-encoding",
    Reads.BYTES,
    Level.FATAL,
    finds="Bytes that are not UTF-8.",
    harm="The trainer stops while loading.",
    hint=(
        "If the file has another encoding, name it (--encoding cp1252, gbk...). Otherwise use --drop invalid-encoding."
    ),
    example=_ROW % (b'"Ol\xe9"', b""),
)
declare(
    "lone-surrogate",
    Reads.BYTES,
    Level.FATAL,
    finds="Half of a surrogate pair, left when a text was cut inside an emoji.",
    harm="The tokenizer raises when the row's batch comes up, perhaps hours into the run.",
    hint="Remove the stray escape, or use --drop lone-surrogate.",
    example=_ROW % (rb'"Hello \ud83d"', b""),
)
declare(
    "line-too-long",
    Reads.BYTES,
    Level.FATAL,
    finds="A line over 16 MiB, or over 256 KiB with --strict.",
    harm="It is usually a whole file on one line, and reading it can exhaust memory.",
    hint="Put one row on each line, raise --max-line-bytes, or use --drop line-too-long.",
    example=_ROW % (b'"%b"' % (b"la " * 700), b""),
    example_settings={"max_line_bytes": 2000},
)
declare(
    "nesting-too-deep",
    Reads.BYTES,
    Level.FATAL,
    finds="Lists and objects nested more than 100 deep.",
    harm="Parsers and templates run out of stack on it.",
    hint="Flatten the row, or use --drop nesting-too-deep.",
    example=_ROW % (b'"Hello"', b', "tree": ' + b"[" * 101 + b"]" * 101),
)
declare(
    "byte-order-mark",
    Reads.BYTES,
    Level.HARMLESS,
    finds="A byte-order mark, as Windows editors write.",
    harm="The trainer stops on the raw file.",
    hint="The frozen copy is free of it. To fix the source, save it as UTF-8 without a mark.",
    rows=False,
)
declare(
    "blank-line",
    Reads.BYTES,
    Level.HARMLESS,
    finds="An empty line.",
    harm="The trainer stops on the raw file.",
    hint="The frozen copy is free of it. To fix the source, delete the line.",
    rows=False,
)
declare(
    "foreign-encoding",
    Reads.BYTES,
    Level.HARMLESS,
    finds="A file in UTF-16 or another encoding than UTF-8.",
    harm="The trainer stops on the raw file.",
    hint="The frozen copy is UTF-8. To fix the source, save it as UTF-8.",
    rows=False,
)
declare(
    "foreign-container",
    Reads.BYTES,
    Level.HARMLESS,
    finds="A file named .jsonl that is a JSON array, compressed, or another container.",
    harm="mlx_lm.lora cannot read the raw file.",
    hint="The frozen copy is JSONL. To fix the source, write it with mlx-dataprep convert.",
    remedies=(Remedy.safe(type="auto"),),
    rows=False,
)
declare(
    "pasted-json",
    Reads.BYTES,
    Level.HARMLESS,
    finds="JSON that was read in spite of a Markdown fence, stray commas, rows run together or Python's printed form.",
    harm="mlx_lm.lora cannot read the raw file.",
    hint="Only punctuation was changed, and the output is standard JSONL.",
    rows=False,
)
declare(
    "stray-quote",
    Reads.BYTES,
    Level.WARNING,
    finds="A quoted cell of a CSV or TSV file that spans lines which look like rows.",
    harm="Several rows are trained as one answer, separators and all.",
    hint='If these are rows, put each cell that holds a quote between quotes, and write the quote itself as "".',
    rows=False,
)
declare(
    "cell-without-value",
    Reads.BYTES,
    Level.WARNING,
    finds="A cell of an xlsx workbook that holds an error such as #N/A, or a formula that was never calculated.",
    harm="It is read as empty, so its row lacks that text.",
    hint="Open the workbook in a spreadsheet program, fix any error, and save it.",
    rows=False,
)
declare(
    "repeated-message",
    Reads.BYTES,
    Level.WARNING,
    finds="A message that a transcript has twice, with the same speaker, time and text, as where two exports overlap.",
    harm="The model learns to say everything twice.",
    hint="Keep one of each with --fix repeated-message.",
    fix=lambda row: (),  # it is made while the messages are joined, where their times are still known
    fix_is_safe=True,
    rows=False,
)
declare(
    "rounded-id",
    Reads.BYTES,
    Level.WARNING,
    finds="A conversation's id that a spreadsheet has rounded, such as 1.23457E+17, or a placeholder such as NULL.",
    harm="Conversations whose ids start alike are joined as one, so answers follow other people's questions.",
    hint="Export the data again without saving it from a spreadsheet, or name another column with --map conversation=",
    rows=False,
)
declare(
    "failed-answer",
    Reads.BYTES,
    Level.HARMLESS,
    finds="A request to a model that failed, was refused or was cut off, in a batch, a trace or a saved response.",
    harm="It is left out, so the data lacks that example.",
    hint="The row is not trained. To have it, send the request again.",
    rows=False,
)
declare(
    "markdown-by-line",
    Reads.BYTES,
    Level.WARNING,
    finds="A Markdown file that --type text cuts into one row for each line.",
    harm="The model sees headings and half sentences alone, and never a whole document.",
    hint="To read each file as one row, use --type documents.",
    rows=False,
)
declare(
    "log-by-line",
    Reads.BYTES,
    Level.WARNING,
    finds="A text file whose lines start with times, as a chat's log does, and that no reader knows.",
    harm="The model learns to write timestamps and single lines, and never to answer.",
    hint="Export the chat as JSON or CSV, for --type auto or transcript. If the lines are the data, use --type text.",
    rows=False,
)
