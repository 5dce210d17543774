"""Gets the measurements and answers of one run's models, with one model in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlx_dataprep.commands.eval_inputs import OpenedRun
from mlx_dataprep.commands.eval_rows import SettledRows
from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.evaluation.answer_files import Replies
from mlx_dataprep.evaluation.answers import AnswerReader, Reply, StoredAnswer
from mlx_dataprep.evaluation.assessment import Assessment
from mlx_dataprep.evaluation.endpoint import Endpoint
from mlx_dataprep.evaluation.exam import Exam, Measured, first_sequences
from mlx_dataprep.evaluation.fused import FusedCheck, WeightsMatch, another_model
from mlx_dataprep.evaluation.generation import Continuation, generate
from mlx_dataprep.evaluation.grading import AnswerSheet
from mlx_dataprep.evaluation.held_out import spread
from mlx_dataprep.evaluation.measuring import measure
from mlx_dataprep.evaluation.models import load, running
from mlx_dataprep.evaluation.request import EvalRequest
from mlx_dataprep.evaluation.samples import Prompt, choose_prompts, with_examples
from mlx_dataprep.evaluation.scorers import Scorer
from mlx_dataprep.evaluation.side_effects import built_in_rows
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Example
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.shipping.chat import ChatSetup
from mlx_dataprep.shipping.checkpoint import Checkpoint
from mlx_dataprep.shipping.fused_proof import match_fused
from mlx_dataprep.shipping.options import PROOF_ROWS
from mlx_dataprep.shipping.readings import choose_rows

_FEWEST_OTHER_ROWS, _MOST_OTHER_ROWS = 4, 32  # training and built-in rows; between these, as many as are held out
_USABLE = 0.7  # of the memory beside the weights; the rest is for activations
_ROWS_FOR_THE_TEMPLATE = 8


class _Weights(NamedTuple):
    label: str  # as a sentence names the model
    folder: Path
    adapter: Path | None = None
    adapter_file: Path | None = None


class _Outcome(NamedTuple):
    measured: Measured
    written: dict[str, list[Continuation]]


@dataclass(frozen=True)
class Examiner:
    first: OpenedRun  # whose rows, mask and reference every run is measured with
    rows: SettledRows
    given: Settings
    request: EvalRequest
    scorers: Sequence[Scorer]
    general: list[Example] | None  # None for the built-in rows
    elsewhere: Replies | Endpoint | None
    fused: FusedCheck | None
    budget: int
    level: float
    progress: Progress
    _bases: dict[object, _Outcome] = field(default_factory=dict)  # runs on the same model and data share theirs

    def assess(self, run: OpenedRun) -> Assessment:
        held_out, tuned = self.rows.held_out, _Weights("the adapter", run.model.folder, run.run.folder.path)
        self.progress.start("Loading the tokenizer")
        engine = ReferenceEngine(run.model, self._trust, self._arguments(run))
        exam = self._exam(run, engine)
        count = self.request.sample_count(self.rows.task, held_out.rows)
        prompts = choose_prompts(held_out, engine, held_out.rows if isinstance(self.elsewhere, dict) else count)
        sampled = set(spread(held_out.rows, count))
        asked = [prompt for prompt in prompts if prompt.row in sampled]
        reader = AnswerReader(engine, self.request.token_limit(self.rows.task, asked, bool(engine.info.think_tags)))
        own, fused_tokenizer = self._fused_engine(run, engine), []
        if self.fused and own:
            some = list(held_out.take(spread(held_out.rows, _ROWS_FOR_THE_TEMPLATE)).examples())
            fused_tokenizer = list(self.fused.tokenizer_objections(engine, own, some))
        ids = [prompt.ids for prompt in asked]
        for_base = {"base": ids}
        if self.request.few_shot:
            examples = self.rows.examples_to_show(run, self.request.few_shot)
            for_base["few_shot"] = [with_examples(prompt, examples, engine) for prompt in asked]
            if (context := held_out.settings.context) and max(map(len, for_base["few_shot"]), default=0) >= context:
                raise UsageError(f"With --few-shot, a prompt exceeds the model's {context:,} tokens. Lower it.")
        load(tuned.folder, tuned.adapter, self._trust, lazy=True)  # a damaged adapter fails before the long work
        answers = {} if self.elsewhere is None else {"given": self._given(prompts, reader)}

        key = self._tokens_of(run), run.copy.id if run.copy else run.name
        if key not in self._bases:
            self._bases[key] = self._run(self._reference(run), exam, None, for_base, engine, reader.max_tokens)
        outcomes = {"base": (base := self._bases[key])}
        outcomes["adapter"] = self._run(tuned, exam, base.measured, {"adapter": ids}, engine, reader.max_tokens)
        if (fused := self.fused) and own:
            fused = replace(fused, weights=self._match(fused, run, engine))
            weights, plain = _Weights("the fused model", fused.files.folder), replace(exam, others={}, probes=[])
            outcomes["fused"] = self._run(weights, plain, base.measured, {"fused": ids}, own, reader.max_tokens)
        for name, written in (item for each in outcomes.values() for item in each.written.items()):
            remaining = iter(written)
            answers[name] = [
                reader.written(each, *next(remaining)) if each.row in sampled else None for each in prompts
            ]

        groups = self.rows.groups[[prompt.row for prompt in prompts]]
        sheets = {
            name: AnswerSheet(self.rows.task, prompts, groups, own, self.scorers) for name, own in answers.items()
        }
        measured = {name: each.measured for name, each in outcomes.items()}
        details = reader.max_tokens, self.level, fused, fused_tokenizer
        return Assessment(held_out, self.rows.groups, exam, engine, measured, sheets, *details)

    @property
    def _trust(self) -> bool:
        return self.given.trainer.trust_remote_code

    def _arguments(self, run: OpenedRun) -> dict[str, object]:
        return run.run.row_settings(self.given).options.template_arguments

    def _tokens_of(self, run: OpenedRun) -> object:
        """Runs for which this is equal make the same tokens of a row, for the same base model."""
        return run.model.folder, run.model.chat_template, repr(self._arguments(run))

    def _exam(self, run: OpenedRun, engine: ReferenceEngine) -> Exam:
        held_out, is_frozen_so = self.rows.held_out, self._tokens_of(run) == self._tokens_of(self.first)
        exam = Exam.of(held_out, engine, self.rows.objective, stored=is_frozen_so)
        if not exam.rows.targets().any():
            raise SourceError("No held-out row has a trained token. Raise --max-seq-length, or name other --data.")
        count = min(max(held_out.rows, _FEWEST_OTHER_ROWS), _MOST_OTHER_ROWS)
        general = built_in_rows(engine.info.has_template)[:count] if self.general is None else self.general
        others = {
            "trained": first_sequences(self.rows.trained[run.name][:count], engine, held_out.settings),
            "general": first_sequences(general, engine, replace(held_out.settings, train_on="assistant")),
        }
        if self.general is not None and not others["general"]:
            raise SourceError(f"No row of {self.request.general} has an answer to measure. Name other --general rows.")
        return replace(exam, others=others)

    def _reference(self, run: OpenedRun) -> _Weights:
        """The base model. For preferences, it has the adapter that the run started from."""
        owner = self.first if run.model.folder == self.first.model.folder else run
        start = owner.run.starting_weights() if self.rows.objective.is_preference else None
        return _Weights("the base model", run.model.folder, owner.run.folder.path if start else None, start)

    def _fused_engine(self, run: OpenedRun, engine: ReferenceEngine) -> ReferenceEngine | None:
        if not self.fused:
            return None
        own = ReferenceEngine(self.fused.files, self._trust, self._arguments(run))
        if own.tokenizer.get_vocab() != engine.tokenizer.get_vocab():
            raise another_model(self.fused.files, run.model, "vocabulary")
        return own

    def _match(self, fused: FusedCheck, run: OpenedRun, engine: ReferenceEngine) -> WeightsMatch:
        """On the rows that `ship` would take."""
        held_out = self.rows.held_out
        chat = ChatSetup.of(engine, None, is_chat=bool(next(held_out.examples()).messages))
        rows = choose_rows(held_out, chat, PROOF_ROWS)
        own, base = (Checkpoint(files, self._trust) for files in (fused.files, run.model))
        return match_fused(own, base, run.run, chat, rows, self.progress)

    def _run(
        self,
        weights: _Weights,
        exam: Exam,
        reference: Measured | None,
        prompts: dict[str, list[list[int]]],
        engine: ReferenceEngine,
        max_tokens: int,
    ) -> _Outcome:
        """`engine` has the model's own tokenizer, which decides where generation stops."""
        with running(weights.label):
            self.progress.start(f"Loading {weights.label}")
            model = load(weights.folder, weights.adapter, self._trust, weights=weights.adapter_file)
            outcome = _Outcome(measure(model, exam, reference, weights.label, self.progress), {})
            room, stops = int(_USABLE * (self.budget - mx.get_active_memory())), set(engine.info.stops.values())
            for name, ids in prompts.items():
                self.progress.count(
                    f"Answers of {weights.label}{' with examples' * (name == 'few_shot')}", len(ids), "answer"
                )
                outcome.written[name] = generate(model, stops, ids, max_tokens, room, self.progress)
            del model
        self.progress.finish()
        return outcome

    def _given(self, prompts: list[Prompt], reader: AnswerReader) -> list[StoredAnswer | None]:
        def reply_to(prompt: Prompt) -> Reply | None:
            if isinstance(self.elsewhere, Endpoint):
                self.progress.advance(1)
                if prompt.messages:
                    return self.elsewhere.ask(prompt.messages, prompt.tools, reader.max_tokens)
                ids = prompt.ids[prompt.ids[0] == reader.engine.info.bos_id :]  # the server adds its own
                return self.elsewhere.complete(reader.engine.decode(ids), reader.max_tokens)
            return (self.elsewhere or {}).get((int(self.rows.held_out.lines[prompt.row]), prompt.turn))

        self.progress.count("Answers from elsewhere", len(prompts), "answer")
        return [reader.replied(prompt, reply) if (reply := reply_to(prompt)) else None for prompt in prompts]
