"""Faults in a row's shape. `judging.parsing` finds them."""

from mlx_dataprep.rules.registry import Level, Reads, declare

declare(
    "invalid-record",
    Reads.STRUCTURE,
    Level.FATAL,
    finds="A row that is in none of mlx-lm's formats, or has a field of the wrong type.",
    harm="The trainer raises when it reaches the row, or prints Python's form of the value into the prompt.",
    hint=(
        'Write {"messages": [{"role": ..., "content": ...}]}, convert with --type and --map, or use --drop '
        "invalid-record."
    ),
    example={"messages": "Hello"},
)
declare(
    "foreign-format",
    Reads.STRUCTURE,
    Level.FATAL,
    finds="A row in another trainer's format, such as Alpaca or ShareGPT.",
    harm="mlx-lm cannot read it.",
    hint="Add --type auto to convert it.",
    example={"instruction": "Say hello.", "output": "Hello."},
)
