"""Rules about whole splits, and about settings that do not suit them."""

from collections.abc import Iterator

from mlx_dataprep.errors import did_you_mean
from mlx_dataprep.findings import Fault, Remedy, plural, quoted
from mlx_dataprep.records import PAIRED, Example, Kind
from mlx_dataprep.rules.dataset import Dataset
from mlx_dataprep.rules.inputs import texts_of
from mlx_dataprep.rules.registry import Level, Reads, chat, edit_names, rule, rule_named
from mlx_dataprep.rules.tools import calling
from mlx_dataprep.settings.merge import Settings, flag_name

_EXACT_MASK = Remedy.safe(train_on="assistant")
_HEAVY_SHARE = 0.7
_SAMPLE_RUNS, _RUN_ROWS = 8, 32


@rule(
    Reads.DATASET,
    Level.FATAL,
    harm="The trainer stops on an empty file, even one for a split that it does not use.",
    hint="Add rows, or remove the file if it is valid.jsonl or test.jsonl.",
    rows=False,
)
def empty_dataset(data: Dataset) -> Iterator[Fault]:
    """A split that has no rows, or a missing split that the run needs."""
    trainer, splits = data.settings.trainer, data.splits()
    for name, needed in (("train", trainer.trains), ("test", trainer.test)):
        if needed and name not in splits:
            way = "Add test.jsonl or --test-size, or remove --test." if name == "test" else "Name data to train on."
            yield Fault("empty-dataset", f"There is no {name} split.", way)
    for name, split in splits.items():
        if not split.rows:
            why = f"Every row of {name} is left out." if split.rejected else f"The {name} split has no rows."
            hint = "Fix the rows that the other findings name." if split.rejected else ""
            yield Fault("empty-dataset", why, hint, file=split.file)


@rule(
    Reads.DATASET,
    Level.FATAL,
    harm="The trainer raises, after it has loaded the weights.",
    hint="Add rows or lower --batch-size.",
    rows=False,
)
def split_too_small(data: Dataset) -> Iterator[Fault]:
    """A split with fewer rows than a batch."""
    trainer = data.settings.trainer
    # Batches by token budget hold any number of rows.
    if data.settings.options.batch_tokens or not (data.tokenizer or "batch_size" in data.settings.given):
        return
    for name, split in data.splits().items():
        # One finding can stand for a whole file that is not read yet, such as a chat without a named speaker.
        if 0 < split.rows < trainer.batch_size and split.kind is not Kind.UNREADABLE:
            is_used = trainer.test if name == "test" else trainer.trains
            more = f"Use {flag_name(f'{name}_size')} {trainer.batch_size} or more" if split.held_out else "Add rows"
            message = f"{name} has {plural(split.rows, 'row')}, fewer than a batch of {trainer.batch_size:,}."
            is_soft = not is_used or (split.kind in PAIRED and not data.training)  # pairs may be for another trainer
            fault = Fault("split-too-small", message, soft=is_soft, file=split.file)
            yield fault.offering(Remedy.safe(batch_size=split.rows), hint=f"{more}, or use {{}}.")


def _kinds(data: Dataset) -> set[Kind]:
    return {split.kind for split in data.splits().values()}


@rule(
    Reads.DATASET,
    Level.FATAL,
    harm="mlx_lm.lora would raise, or learn the bad answers too.",
    hint="Remove --stock for preference data. Use --train-on assistant for segments.",
    rows=False,
)
def untrainable_format(data: Dataset) -> Iterator[Fault]:
    """Preference or KTO rows given to train --stock, or segments without --train-on."""
    if data.training and data.settings.options.stock and (paired := sorted(_kinds(data).intersection(PAIRED))):
        yield Fault("untrainable-format", f"mlx_lm.lora cannot train on {paired[0].label} data.", "Remove --stock.")
    if Kind.SEGMENTS in _kinds(data) and not data.settings.options.train_on:
        yield Fault("untrainable-format", "mlx_lm.lora cannot read segments.").offering(_EXACT_MASK)


@rule(
    Reads.DATASET,
    Level.FATAL,
    harm="The trainer raises on the first batch.",
    hint="Use the instruct version of the model, or teach this one to chat with {}.",
    remedies=(Remedy.unsafe(chat_template="plain"), Remedy.unsafe(chat_template="chatml")),
    rows=False,
    needs_model=True,
)
def no_template(data: Dataset) -> Iterator[Fault]:
    """Chat or prompt/completion rows for a model that has no chat template."""
    if (
        data.tokenizer
        and not data.tokenizer.has_template
        and _kinds(data) - {Kind.UNREADABLE, Kind.TEXT, Kind.SEGMENTS}
    ):
        yield Fault("no-template", f"{data.settings.trainer.model} has no chat template.")


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model learns to answer after a tool's result, and never to make the call.",
    hint="Use {}, which trains every answer and call.",
    example=[calling({"harbour": "Leith"})],
    example_settings={"mask_prompt": True},
    rows=False,
    remedies=(_EXACT_MASK,),
)
def untrained_calls(data: Dataset) -> Iterator[Fault]:
    """Training rows with tool calls, of which the mask trains less than a third."""
    rows = (data.comparable() & (data.split_of == 0)).nonzero()[0]
    calls, trained = data.column("calls")[rows], data.column("calls_trained")[rows]
    if 3 * trained.sum() < calls.sum():
        share = f"{trained.sum():,} of {plural(int(calls.sum()), 'tool call')}"
        message = f"The mask trains {share}. This is the first row with one that it leaves out."
        yield Fault("untrained-calls", message).at(*data.place(rows[(calls > trained).argmax()]))


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model mostly learns to write prompts, and the loss says little about its answers.",
    hint="Use {} to train the answers only, or --train-on all if the prompts are meant to be learned.",
    rows=False,
    needs_model=True,
    remedies=(_EXACT_MASK,),
)
def prompt_heavy(data: Dataset) -> Iterator[Fault]:
    """No mask, while prompts, tools and tool results are 70% or more of the training rows' text."""
    import numpy as np

    train, is_masked = data.splits().get("train"), data.settings.options.train_on or data.settings.trainer.mask_prompt
    if is_masked or not (data.tokenizer and train and train.kind in (Kind.CHAT, Kind.COMPLETION)):
        return
    rows = np.flatnonzero(data.comparable() & (data.split_of == 0))
    # A few runs of neighbours stand for a large set, so that little of it is read again.
    sample = np.concatenate([run[:_RUN_ROWS] for run in np.array_split(rows, _SAMPLE_RUNS)])
    sizes = np.array([_text_sizes(example) for example in data.examples(sample)]).reshape(-1, 2)
    prompts, answers = sizes.sum(axis=0)
    if prompts and (share := prompts / (prompts + answers)) >= _HEAVY_SHARE:
        message = f"There is no mask, so about {share:.0%} of the loss falls on prompts."
        yield Fault("prompt-heavy", message, file=train.file)


def _text_sizes(example: Example) -> tuple[int, int]:
    """The bytes of text that the assistant reads, and that it writes."""
    written = [message for message in example.messages if message["role"] == "assistant"]
    whole, own = (len("".join(texts_of(part)).encode()) for part in ([example.messages, example.tools], written))
    return whole - own, own


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="What is left may be another, easier dataset than the one that you meant to train on.",
    hint="See whether --fix all or --overflow split keeps more of them. freeze lists them in rejected.jsonl.",
    example=[chat("Hi", "Hello"), chat("Hi", " ")],
    example_settings={"drop": ["empty-content"]},
    rows=False,
)
def many_dropped(data: Dataset) -> Iterator[Fault]:
    """Over a fifth of the rows left out."""
    left_out = int(data.left_out().sum())
    if left_out > data.rows / 5:
        message = (
            f"{left_out:,} of {plural(data.rows, 'row')} are left out ({left_out / data.rows:.0%}), this one first."
        )
        yield Fault("many-dropped", message).at(*data.place(int(data.left_out().argmax())))


def unsuited_settings(data: Dataset) -> Iterator[Fault]:
    """Settings that do not suit the rows or the template."""
    settings = data.settings
    if Kind.TEXT in _kinds(data) and settings.trainer.mask_prompt and not settings.options.train_on:
        hint = "Use {}, or write the rows as prompt and completion."
        message = "Text rows have no prompt to mask, and the trainer raises."
        fault = Fault("invalid-setting", message, file=settings.origin("mask_prompt"))
        yield fault.offering(Remedy.safe(mask_prompt=False), hint=hint)
    if settings.options.stratify and not data.labels and _kinds(data).isdisjoint((Kind.KTO, Kind.UNREADABLE)):
        message = "--stratify finds no labels: the answers are not a few short ones that recur."
        fault = Fault("invalid-setting", message, "Remove --stratify.", file=settings.origin("stratify"))
        if Kind.TEXT in _kinds(data):
            hint = "Name the columns with --map text=COLUMN --map label=COLUMN, or remove --stratify."
            fault = fault._replace(message="--stratify finds no labels: the rows are read as plain text.", hint=hint)
        if Kind.TEXT in _kinds(data) and not settings.options.type:
            fault = fault.offering(
                Remedy.safe(type="auto"), hint="Add {} to read a label column, or remove --stratify."
            )
        yield fault
    if settings.options.answer_schema and _kinds(data) & {Kind.TEXT, Kind.SEGMENTS}:
        message, hint = (
            "Text rows have no answer for --answer-schema to judge.",
            "Write the rows as chats, or remove it.",
        )
        yield Fault("invalid-setting", message, hint, file=settings.origin("answer_schema"))
    if settings.options.template_arg and not settings.options.train_on and _kinds(data).isdisjoint(PAIRED):
        message = "mlx_lm.lora cannot pass --template-arg to the template, so it would train other tokens."
        fault = Fault("invalid-setting", message, file=settings.origin("template_arg"))
        yield fault.offering(_EXACT_MASK, hint="Add {}, or remove it.")
    if settings.options.order == "prefix" and not settings.options.train_on and _kinds(data).isdisjoint(PAIRED):
        fault = Fault("ignored-setting", "--order prefix needs an exact mask, so it only shuffles the rows.")
        yield fault.at(settings.origin("order")).offering(_EXACT_MASK, hint="Add {}.")
    known = data.tokenizer.variables if data.tokenizer else None
    for name in settings.options.template_arguments:
        if known is not None and name not in known:
            message = f"The model's template does not read {quoted(name)}.{did_you_mean(name, known)}"
            yield Fault(
                "ignored-setting", message, "Correct or remove --template-arg.", file=settings.origin("template_arg")
            )
    if settings.options.system and _kinds(data) & {Kind.TEXT, Kind.SEGMENTS}:
        message = "Text rows have no place for the message of --system."
        yield Fault("ignored-setting", message, "Remove --system.", file=settings.origin("system"))
    if settings.options.remove and not (data.column("fixes") >> edit_names().index("remove") & 1).any():
        hint = "The pattern is a Python regex, searched in each message. Try it on one row with 'mlx-dataprep show'."
        yield Fault("ignored-setting", "--remove matches nothing.", hint, file=settings.origin("remove"))


def option_faults(settings: Settings, has_model: bool) -> Iterator[Fault]:
    """Our own options that have no effect together with the others."""
    trainer, options = settings.trainer, settings.options

    def fault(rule: str, name: str, message: str, hint: str) -> Fault:
        return Fault(rule, message, hint, file=settings.origin(name))

    is_mask_named = options.train_on and not settings.mask_derived_from
    for name, is_set in (("overflow", options.overflow != "error"), ("train_on", is_mask_named)):
        if is_set and not has_model:
            yield fault("ignored-setting", name, f"{flag_name(name)} needs a tokenizer.", "Add --model.")
    if options.turns == "each" and not (trainer.mask_prompt or options.train_on == "last"):
        message = "With --turns each and this mask, earlier turns are trained once for every later one."
        yield fault("ignored-setting", "turns", message, "Add --mask-prompt, or use --train-on assistant alone.")
    if options.train_on == "all" and trainer.mask_prompt:
        yield fault("ignored-setting", "mask_prompt", "--train-on all trains the prompt too.", "Remove one of them.")
    if options.truncate != "start" and options.overflow != "truncate":
        message = f"--truncate {options.truncate} applies only with --overflow truncate."
        yield fault("ignored-setting", "truncate", message, "Add --overflow truncate, or remove it.")
    for flag in () if has_model else ("fix", "deny"):
        for name in settings.value(flag):
            if name != "all" and rule_named(name).needs_model:
                yield fault("ignored-setting", flag, f"--{flag} {name} needs the model's template.", "Add --model.")
    is_splitting = options.valid_size or options.test_size or options.splits_from or options.resplit
    if options.stratify and not (is_splitting or options.max_rows):
        message = "--stratify applies only when splitting or sampling."
        yield fault("ignored-setting", "stratify", message, "Add --valid-size, --resplit or --max-rows.")
    if options.group_by and not is_splitting:
        yield fault("ignored-setting", "group_by", "--group-by applies only when splitting.", "Add --valid-size.")
