"""This product's own settings: flags, and the keys under a recipe's `dataprep:`."""

import json
from dataclasses import dataclass
from typing import Literal

from mlx_dataprep.errors import UsageError
from mlx_dataprep.records import MAX_LINE_BYTES, Json
from mlx_dataprep.settings.fields import Role, setting
from mlx_dataprep.settings.trainer import DATA

RULES = "Rules"
READING = "Reading other formats"
SHAPING = "Shaping the frozen copy"
PLANNING = "Planning"
RUNNING = "The run"
SPEED = "Speed"


@dataclass(frozen=True)
class Options:
    revision: str | None = setting(None, "The model's branch, tag or commit.", DATA)
    train_on: Literal["all", "last", "assistant"] | None = setting(
        None, "Train on: assistant (every answer), last or all.", DATA, metavar="MASK", role=Role.TOKENS | Role.LOOP
    )
    template_arg: tuple[str, ...] = setting(
        (),
        "With --train-on, give the template a variable. Repeats.",
        DATA,
        metavar="NAME=VALUE",
        commas=False,
        role=Role.TOKENS | Role.LOOP,
    )
    chat_template: str | None = setting(
        None,
        "plain, chatml, llama3, another model or a Jinja file.",
        DATA,
        metavar="TEMPLATE",
        role=Role.TOKENS | Role.LOOP,
    )
    objective: Literal["sft", "dpo", "orpo", "simpo", "kto"] | None = setting(
        None, "By default dpo for pairs, kto for labelled rows, and else sft.", DATA, role=Role.LOOP | Role.RESUME
    )
    beta: float | None = setting(
        None,
        "A preference objective's β: 0.1, or 2 for simpo.",
        DATA,
        least=1e-9,
        role=Role.LOOP | Role.RESUME | Role.SWEEP,
    )
    gamma: float | None = setting(
        None, "SimPO's margin γ; 0.5 by default.", DATA, least=0, role=Role.LOOP | Role.RESUME | Role.SWEEP
    )

    strict: bool = setting(False, "Accept only plain alternating chats in clean UTF-8.", RULES)
    allow: tuple[str, ...] = setting((), "Make this error a warning. Repeats.", RULES, metavar="RULE")
    drop: tuple[str, ...] = setting(
        (), "Leave out the rows that this rule finds. Repeats.", RULES, metavar="RULE", role=Role.SELECTION
    )
    fix: tuple[str, ...] = setting(
        (), "Fix the rows that this rule finds, or all. Repeats.", RULES, metavar="RULE", role=Role.ROWS
    )
    deny: tuple[str, ...] = setting((), "Make this warning an error, or all. Repeats.", RULES, metavar="RULE")
    near_duplicates: float | None = setting(
        None, "Report rows this similar, such as 0.8.", RULES, least=0.3, most=1, role=Role.SELECTION
    )
    answer_schema: str | None = setting(None, "Every answer must fit this JSON Schema.", RULES, metavar="FILE")
    exclude: tuple[str, ...] = setting(
        (), "No training row may hold a prompt of this source. Repeats.", RULES, metavar="FILE", commas=False
    )
    max_line_bytes: int = setting(MAX_LINE_BYTES, "The longest line to read.", RULES, size=True, least=1)
    max_findings: int = setting(1000, "Findings to list for each rule. All are counted.", RULES, least=1)

    type: str | None = setting(
        None,
        "Convert the rows from: auto, alpaca, transcript...",
        READING,
        metavar="TYPE",
        role=Role.READING,
    )
    map: tuple[str, ...] = setting(
        (),
        "Name a field's column, or a role's speaker. Repeats.",
        READING,
        metavar="FIELD=COLUMN",
        role=Role.READING,
    )
    encoding: str | None = setting(None, "The files' encoding, such as gbk or cp1252.", READING, role=Role.READING)
    sheet: str | None = setting(None, "The workbook's sheet to read.", READING, metavar="NAME", role=Role.READING)
    gap: str | None = setting(
        None,
        "The pause that ends a conversation; 6h in a messenger.",
        READING,
        metavar="TIME",
        role=Role.READING,
    )

    system: str | None = setting(
        None, "A system message for rows that have none.", SHAPING, metavar="TEXT", role=Role.ROWS
    )
    remove: tuple[str, ...] = setting(
        (),
        "Remove this from every text, such as a signature. Repeats.",
        SHAPING,
        metavar="REGEX",
        commas=False,
        role=Role.ROWS,
    )
    overflow: Literal["error", "drop", "truncate", "split"] = setting(
        "error", "Long rows: error, drop, truncate, split.", SHAPING, metavar="POLICY", role=Role.ROWS
    )
    truncate: Literal["start", "middle", "end"] = setting(
        "start", "Where --overflow truncate cuts a prompt.", SHAPING, role=Role.ROWS
    )
    turns: Literal["keep", "each"] = setting("keep", "each: one row per assistant turn.", SHAPING, role=Role.ROWS)
    tool_arguments: Literal["object", "string"] | None = setting(
        None, "Store tool-call arguments as objects or as JSON strings.", SHAPING, role=Role.ROWS
    )
    valid_size: float | None = setting(
        None, "Hold out this share or number of rows for validation.", SHAPING, least=0, role=Role.SELECTION
    )
    test_size: float | None = setting(
        None, "Hold out this share or number of rows for the test.", SHAPING, least=0, role=Role.SELECTION
    )
    group_by: str | None = setting(
        None, "Keep rows that share this field's value in one split.", SHAPING, metavar="FIELD", role=Role.SELECTION
    )
    stratify: bool = setting(False, "Keep each label's share in every split.", SHAPING, role=Role.SELECTION)
    resplit: bool = setting(False, "Pool the splits, and split them again.", SHAPING, role=Role.SELECTION)
    max_rows: int | None = setting(
        None, "Train on a seeded sample of this many rows.", SHAPING, metavar="N", least=1, role=Role.SELECTION
    )
    splits_from: str | None = setting(
        None, "Keep each row in the split that it has in this copy.", SHAPING, metavar="COPY", role=Role.SELECTION
    )
    order: Literal["file", "length", "shuffle", "prefix"] = setting(
        "file", "The order of the training rows.", SHAPING, role=Role.SELECTION
    )
    data_seed: int = setting(
        0, "The seed for splitting, sampling and order.", SHAPING, least=0, most=2**32 - 1, role=Role.SELECTION
    )

    epochs: float | None = setting(None, "Train for this many passes over the rows.", PLANNING, least=1e-6)
    machine: str | None = setting(None, "Plan for this Mac, such as m4-16gb.", PLANNING, metavar="MAC")
    memory: str | None = setting(None, "Plan for this much usable memory, such as 10GiB.", PLANNING, metavar="SIZE")
    fit: bool = setting(False, "Adjust checkpointing and the batch to fit the memory.", PLANNING)
    loss: Literal["auto", "lean", "full"] = setting(
        "auto", "With --train-on, lean computes logits for trained tokens only.", PLANNING, role=Role.LOOP
    )
    batch_tokens: int | None = setting(
        None,
        "With --train-on, fill each batch up to this many positions.",
        PLANNING,
        metavar="N",
        least=2,
        role=Role.LOOP,
    )
    max_shapes: int | None = setting(
        None,
        "With --train-on, compile at most this many batch shapes.",
        PLANNING,
        metavar="N",
        least=1,
        role=Role.LOOP,
    )
    shared_start: bool = setting(
        True, "With --train-on, compute the tokens that a batch's rows share once.", PLANNING, role=Role.LOOP
    )
    chunked_recurrence: bool = setting(
        True, "With --train-on, train gated-delta layers in chunks.", PLANNING, role=Role.LOOP
    )
    tokens_per_second: float | None = setting(
        None, "The speed that the trainer printed, for the hours in the plan.", PLANNING, metavar="N", least=1e-3
    )

    out: str | None = setting(None, "The frozen copy's folder. Default: frozen/<id>.", SHAPING, metavar="DIR")
    trial: bool | None = setting(
        None, "First measure the heaviest batch's memory. The default on a GPU, and with --fit.", RUNNING
    )
    stock: bool = setting(False, "Run the unmodified mlx_lm.lora, without the guards.", RUNNING)
    rank: int | None = setting(None, "LoRA's rank; 8 by default.", RUNNING, metavar="N", least=1, role=Role.SWEEP)
    lora_scale: float | None = setting(
        None, "LoRA's scale; 20 by default.", RUNNING, metavar="N", least=1e-9, role=Role.SWEEP
    )
    sweep: tuple[str, ...] = setting(
        (),
        "Try these values, and keep the best run. Repeats.",
        RUNNING,
        metavar="NAME=A,B",
        commas=False,
        role=Role.LOOP,
    )
    keep_best: bool = setting(False, "Keep the weights with the lowest validation loss.", RUNNING, role=Role.LOOP)
    early_stop: int | None = setting(
        None,
        "Stop after N validations without a gain, and keep the best.",
        RUNNING,
        metavar="N",
        least=1,
        role=Role.LOOP,
    )
    grad_clip: float | None = setting(
        None, "Clip gradients to this norm.", RUNNING, metavar="NORM", least=1e-12, role=Role.LOOP | Role.SWEEP
    )
    resume: bool = setting(False, "Continue from the last checkpoint.", RUNNING, role=Role.LOOP)
    overwrite: bool = setting(False, "Replace an adapter that is already there.", RUNNING)
    detach: bool = setting(False, "Train in the background; see the status command.", RUNNING)
    hosts: str | None = setting(None, "Train on these IPv4 addresses, separated by commas.", RUNNING, role=Role.LOOP)
    hostfile: str | None = setting(
        None, "Train on the hosts of this mlx.launch file.", RUNNING, metavar="FILE", role=Role.LOOP
    )

    workers: int | None = setting(None, "Processes to use; by default one per core, up to 8.", SPEED, least=1, most=256)
    engine: Literal["auto", "fast", "reference"] = setting("auto", "reference: only mlx-lm's own tokenizer.", SPEED)
    cache: bool = setting(True, "Reuse results for unchanged data.", SPEED)
    cache_size: int = setting(2**30, "The cache's limit.", SPEED, size=True)
    index_memory: int = setting(2**27, "The duplicate index moves to disk beyond this.", SPEED, size=True, least=1)

    @property
    def template_arguments(self) -> Json:
        """The variables of --template-arg. A value is JSON if it parses, with True and False too, and else text."""
        arguments = {}
        for pair in self.template_arg:
            name, equals, text = pair.partition("=")
            if not equals or not name.isidentifier():
                raise UsageError(f"--template-arg takes NAME=VALUE, such as enable_thinking=false, not {pair!r}.")
            try:
                arguments[name] = json.loads(text.lower() if text in ("True", "False") else text, parse_constant=str)
            except ValueError:
                arguments[name] = text
        return arguments
