"""The `export` job: find the sources, plan, write a draft, and publish it with its manifest."""

import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from mlx_dataprep.checking.check import Checked, run_check
from mlx_dataprep.checking.engines import Tokenizers
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.commands.check import DamagedCopy, resolve_data
from mlx_dataprep.errors import UsageError
from mlx_dataprep.exports.checked import CheckedRows, holds_tokens
from mlx_dataprep.exports.documents import Written
from mlx_dataprep.exports.instructions import InstructionHandler
from mlx_dataprep.exports.layout import ExportLayout
from mlx_dataprep.exports.options import ExportOptions, SourceOptions
from mlx_dataprep.exports.outcome import ExportRefused, ExportResult
from mlx_dataprep.exports.parquet import pyarrow
from mlx_dataprep.exports.place import Destination
from mlx_dataprep.exports.plan import NO_LIMIT, ExportPlan, export_settings, make_plan
from mlx_dataprep.exports.pretraining import TextHandler
from mlx_dataprep.exports.sources import named_paths, resolve_sources
from mlx_dataprep.exports.streamed import Stream, local_files
from mlx_dataprep.exports.vocabulary import TOKENIZER_FILE, is_from_files
from mlx_dataprep.frozen.manifest import REJECTED, describe, is_sealed, seal
from mlx_dataprep.frozen.rejected import write_rejected
from mlx_dataprep.frozen.reuse import remember_local
from mlx_dataprep.frozen.split_files import portable, portable_names
from mlx_dataprep.frozen.writer import describe_model, describe_sources, describe_split
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import PAIRED, Json, Manifest
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.sources.blocks import changed
from mlx_dataprep.storage.atomic import contents
from mlx_dataprep.storage.cache import Cache
from mlx_dataprep.storage.paths import expand_home
from mlx_dataprep.storage.scratch import scratch_folder


def run_export(options: ExportOptions, settings: Settings, progress: Progress = SILENT) -> ExportResult:
    format = options.validated_format()
    if format == "parquet":
        pyarrow()
    place = Destination(expand_home(options.out)) if options.out else Destination.under(str(options.output_prefix))
    with scratch_folder() as scratch, suppress(ExportRefused):
        outcome = ExportResult(place, settings.options.max_findings, scratch / "pipes")
        try:
            resolved = _resolve(options.source, export_settings(options, settings, scratch), scratch, progress)
        except DamagedCopy as error:
            outcome.restart(error.report)
            return outcome
        plan = make_plan(options, format, resolved)
        by_sentence = options.split_sentences and isinstance(plan.handler, TextHandler)
        layout = ExportLayout(format, place, options.append_eod, by_sentence, plan.with_labels, bool(options.handler))
        outcome.notes = list(resolved.request.notes)
        vocabulary = filter(None, (options.tokenizer.vocab_file, options.tokenizer.merge_file))
        with place.draft([*local_files(resolved), *vocabulary], outcome.notes) as draft:
            _Export(options, plan, layout, outcome, draft, scratch).run()
    return outcome


def _resolve(options: SourceOptions, settings: Settings, scratch: Path, progress: Progress) -> ResolvedData:
    paths = named_paths(options, settings, scratch)
    if not options.load_arguments and (not paths or (len(paths) == 1 and is_sealed(Path(paths[0])))):
        return resolve_data(paths, settings, progress)
    return resolve_sources(paths, options, settings, progress)


def _those_set(settings: Settings, *names: str) -> Json:
    """Settings that the manifest records only when they are set, so that other exports keep their ids."""
    return {name: value for name in names if (value := settings.value(name))}


class _Export:
    """Fills the draft of one export."""

    def __init__(
        self,
        options: ExportOptions,
        plan: ExportPlan,
        layout: ExportLayout,
        outcome: ExportResult,
        draft: Path,
        scratch: Path,
    ) -> None:
        self._options, self._plan, self._layout, self._outcome, self._draft = options, plan, layout, outcome, draft
        self._resolved = resolved = plan.resolved
        self._prefix = layout.place.prefix
        own = resolved.settings.options
        cache, trust = Cache.open(own.cache, own.cache_size), resolved.settings.trainer.trust_remote_code
        self._tokenizers = (
            Tokenizers(resolved.model, trust, cache, scratch, resolved.progress, own.template_arguments)
            if resolved.model
            else None
        )

    def run(self) -> None:
        """Fill the draft and seal it, or raise ExportRefused."""
        body = self._checked(self._resolved) if self._plan.needs_check else self._streamed(None)
        self._outcome.manifest = self._sealed(body)

    def _checked(self, resolved: ResolvedData) -> Json:
        stored = resolved.copy.path if resolved.copy and not self._plan.handler and holds_tokens(resolved) else None
        makes_tokens = not (stored or self._plan.handler) or resolved.settings.trainer.max_seq_length < NO_LIMIT
        with run_check(resolved if makes_tokens else replace(resolved, model=None), self._plan.rule_set) as checked:
            self._outcome.restart(checked.report)
            if checked.report.ok:
                self._outcome.notes[:] = checked.report.notes
                self._tokenizers = checked.tokenizers or self._tokenizers
                body = self._streamed(checked) if self._plan.handler else self._rendered(checked, stored)
                return body | {"sources": describe_sources(checked)}
        specs = [replace(spec, type=spec.type or "auto") for spec in resolved.request.specs]
        if "foreign-format" not in checked.report.errors or specs == resolved.request.specs:
            raise ExportRefused
        return self._checked(replace(resolved, request=replace(resolved.request, specs=specs)))

    def _streamed(self, checked: Checked | None) -> Json:
        assert self._plan.handler and self._tokenizers
        stream = Stream(self._resolved, self._plan.rule_set, self._plan.handler, self._layout, self._outcome, checked)
        splits = stream.write(self._draft, self._tokenizers)
        if not self._outcome.ok:
            raise ExportRefused
        sources, copy = stream.feed.sources, self._resolved.copy
        if copy and {each["sha256"] for each in sources} - {each["sha256"] for each in copy.manifest["files"].values()}:
            raise changed(copy.path)
        names = portable([each["name"] for each in sources])
        return {
            "dtype": self._layout.dtype(self._tokenizers.info),
            "splits": splits,
            "sources": [each | {"name": name} for each, name in zip(sources, names, strict=True)],
        }

    def _rendered(self, checked: Checked, stored: Path | None) -> Json:
        if self._outcome.rejected:
            write_rejected(checked, self._draft / f"{self._prefix}{REJECTED}", portable_names(checked.table))
        rows, tokenizers = CheckedRows(checked, stored, self._resolved.progress), self._tokenizers
        paired = next((kind.label for kind in checked.selection.kinds.values() if kind in PAIRED), None)
        if self._layout.format == "parquet":
            if paired and tokenizers:
                self._outcome.notes.append(f"A {paired} trainer tokenizes for itself, so the rows have no input_ids.")
            shape, with_tokens = rows.shape(), bool(tokenizers and not paired)
            splits = rows.write_rows(self._draft, shape, with_tokens)
            return {"dtype": "int32" if with_tokens else None, "splits": splits, "json_fields": shape.json_fields()}
        if paired:
            raise UsageError(f"A stream of tokens cannot hold {paired} rows' judgements. Use --format parquet.")
        assert tokenizers
        splits = rows.write_tokens(self._draft, self._layout, tokenizers.info)
        return {"dtype": self._layout.dtype(tokenizers.info), "splits": splits}

    def _sealed(self, body: Json) -> Manifest:
        draft, settings, model = self._draft, self._resolved.settings, describe_model(self._tokenizers)
        if model and self._tokenizers:
            info, files = self._tokenizers.info, self._tokenizers.files
            model |= {"vocab_size": info.vocab_size, "eos_id": info.eos_id}
            if is_from_files(self._options.tokenizer):
                shutil.copyfile(files.folder / TOKENIZER_FILE, draft / f"{self._prefix}{TOKENIZER_FILE}")
            else:
                remember_local(files)
        splits: dict[str, Written] = body.pop("splits")
        self._resolved.progress.start("Hashing")
        rows = {f"{self._prefix}{REJECTED}": self._outcome.rejected}
        manifest = {
            "format": self._layout.format,
            "files": {name: describe(draft / name, rows.get(name)) for name in sorted(contents(draft))},
            "splits": {split: asdict(written) for split, written in splits.items()},
            **body,
            "model": model,
            "settings": self._token_settings(any(each.trained is not None for each in splits.values())),
            "policies": {
                "split": describe_split(settings),
                "overflow": settings.options.overflow,
                **_those_set(settings, "system", "remove"),
            },
            "waivers": {
                "allow": sorted(self._plan.rule_set.warn_only.union(settings.options.allow)),
                "drop": sorted(self._plan.rule_set.dropped.union(settings.options.drop)),
                **_those_set(settings, "fix", "deny"),
            },
            "dropped": dict(sorted(self._outcome.dropped.items())),
        }
        return seal(draft, "export", manifest, self._prefix)

    def _token_settings(self, has_labels: bool) -> Json:
        handler, settings = self._plan.handler, self._resolved.settings
        train_on = handler.train_on if isinstance(handler, InstructionHandler) else settings.options.train_on
        text = handler if isinstance(handler, TextHandler) else None
        return {
            "handler": self._options.handler and Path(self._options.handler).name,
            "json_keys": text and text.keys,
            "sentences": text and text.language and {"lang": text.language, "keep_newlines": text.keep_space},
            "append_eod": self._layout.format == "bin"
            or (self._layout.format == "megatron" and self._layout.append_eod),
            "train_on": train_on if has_labels else None,
            "max_seq_length": limit if (limit := settings.trainer.max_seq_length) < NO_LIMIT else None,
            **({} if self._options.tokenizer.special_tokens else {"special_tokens": False}),
            **({} if handler else _those_set(settings, "template_arg")),
        }
