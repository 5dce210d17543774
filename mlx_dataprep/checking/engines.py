"""Chooses the engine, and compares a fast one with mlx-lm for as long as it runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mlx_dataprep.checking.report import ModelInfo
from mlx_dataprep.checking.workers import Pool
from mlx_dataprep.errors import DataprepError, first_line
from mlx_dataprep.model.engine import REFERENCE, Engine, Probe, SpotCheck, TokenizerInfo
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.progress import Progress
from mlx_dataprep.storage.atomic import writing
from mlx_dataprep.storage.cache import Cache

if TYPE_CHECKING:
    from mlx_dataprep.fastpath.engine import FastSpec
    from mlx_dataprep.model.reference import ReferenceEngine

Job = TypeVar("Job")
Result = TypeVar("Result")
Work = Callable[[Engine, Job], tuple[Result, list[SpotCheck]]]
# Below this, loading a second tokenizer costs more than it saves.
WORTH_A_FAST_ENGINE = 2**17


class EngineMismatch(DataprepError):
    """A fast engine refuses the tokenizer or disagrees with mlx-lm. The next one takes over."""


@dataclass(frozen=True)
class EngineChoice:
    name: str
    fallbacks: list[str] = field(default_factory=list)  # why each faster engine is not used


class Tokenizers:
    """A model's engines. Nothing is loaded until a result is not in the cache."""

    def __init__(
        self,
        files: ModelFiles,
        trust_remote_code: bool,
        cache: Cache,
        scratch: Path,
        progress: Progress,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.files = files
        self._spec = _ReferenceSpec(files, trust_remote_code, dict(sorted((template_arguments or {}).items())))
        template = files.chat_template and files.chat_template.source
        self.key = (files.hashes, trust_remote_code, self._spec.template_arguments, template)
        self._cache, self._scratch, self._progress = cache, scratch, progress
        self._built: dict[str, Engine] = {}  # the fast engine of this process
        self._probed: set[str] = set()

    @cached_property
    def reference(self) -> "ReferenceEngine":
        return self._spec.build()

    @property
    def is_known(self) -> bool:
        return self._cache.has(("facts", self.key))

    @cached_property
    def info(self) -> TokenizerInfo:
        from mlx_dataprep.model.embeddings import new_tokens, untrained_tokens  # workers are spared NumPy

        info = self._cache.fetch(("facts", self.key), TokenizerInfo, lambda: self.reference.info)
        if not (tokens := new_tokens(self.files, info)):
            return info
        key = ("untrained", self.files.identity, tokens)
        if (untrained := self._cache.get(key, list[str])) is None:
            if (untrained := untrained_tokens(self.files, tokens)) is None:
                self._progress.note(f"Cannot read the embeddings of {self.files.id} to see if it knows the template.")
                return info
            self._cache.put(key, untrained)
        return replace(info, untrained_tokens=untrained)

    @property
    def model_info(self) -> ModelInfo:
        return ModelInfo(self.files.id, self.files.revision, self.info.template_sha256)

    def attempt(self, wanted: str, size: int, task: Callable[[str], Result]) -> tuple[Result, EngineChoice]:
        """Run `task` with an engine's name, and start again with the next engine on an EngineMismatch."""
        is_wanted = wanted != REFERENCE and (wanted != "auto" or size >= WORTH_A_FAST_ENGINE)
        if not (fast := _fast_engines() if is_wanted else []):
            return task(REFERENCE), EngineChoice(REFERENCE)
        names, key = [*fast, REFERENCE], ("engine", self.key)
        choice = self._cache.get(key, EngineChoice) or EngineChoice(names[0])
        while True:
            try:
                return task(choice.name), choice
            except EngineMismatch as error:
                following = names[names.index(choice.name) + 1] if self.reference.is_ordinary else REFERENCE
                choice = EngineChoice(following, [*choice.fallbacks, f"{choice.name} {error}"])
                self._cache.put(key, choice)
                self._progress.note(f"The engine {choice.fallbacks[-1]}; starting again with {following}.")

    def map(self, name: str, pool: Pool, work: Work[Job, Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Run `work` on each job with the named engine, and yield the results in order.

        A fast engine's result is yielded only after the built-in probes and its own spot checks agree with mlx-lm.
        """
        if name == REFERENCE:
            task = _Task(self._spec, work, None if pool.size else {name: self.reference})
            yield from (result for result, _ in pool.map(task, jobs))
            return
        from mlx_dataprep.fastpath.spot_checks import built_in_probes

        probes = [] if name in self._probed else [_Probes(built_in_probes(self.info))]
        task = _Task(self._fast_spec(name), work, None if pool.size else self._built)
        for result, spot_checks in pool.map(task, chain(probes, jobs)):
            self._confirm(spot_checks, "the built-in probes" if result is None else "a row of the data")
            self._probed.add(name)
            if result is not None:
                yield result

    def _confirm(self, spot_checks: list[SpotCheck], where: str) -> None:
        from mlx_dataprep.fastpath.spot_checks import answers

        expected = answers(self.reference, [probe for probe, _ in spot_checks])
        for truth, (_, claim) in zip(expected, spot_checks, strict=True):
            if claim != (len(truth) if isinstance(claim, int) and isinstance(truth, list) else truth):
                raise EngineMismatch(f"disagrees with mlx-lm on {where}")

    def _fast_spec(self, name: str) -> "FastSpec":
        from mlx_dataprep.fastpath.engine import FastSpec

        reference = self.reference
        if not reference.is_ordinary:
            raise EngineMismatch("cannot stand in for a tokenizer that has its own Python code")
        path = self._scratch / "tokenizer.json"
        if not path.exists():
            with writing(path):
                path.write_text(reference.as_json(), "utf-8")
        templates, context = reference.templates, reference.template_context
        return FastSpec(name, path, self.info, templates, context, *reference.additions, reference.normalizes_messages)


def _fast_engines() -> list[str]:
    """The names of the fast engines, best first. Without the fastpath package there are none."""
    try:
        from mlx_dataprep.fastpath.encoders import ENCODERS
    except ImportError:
        return []
    return list(ENCODERS)


@dataclass(frozen=True)
class _Probes:
    probes: list[Probe]


@dataclass(frozen=True)
class _ReferenceSpec:
    files: ModelFiles
    trust_remote_code: bool
    template_arguments: dict[str, Any]

    def build(self) -> "ReferenceEngine":
        from mlx_dataprep.model.reference import ReferenceEngine

        return ReferenceEngine(self.files, self.trust_remote_code, self.template_arguments)


# In a worker, the last engine that it built and the spec of that. Later tasks reuse it, since building takes a while.
_WORKER_ENGINE: list[tuple[object, Engine]] = []


@dataclass
class _Task(Generic[Job, Result]):
    """Runs `work` with an engine, in this process or in a worker."""

    spec: "FastSpec | _ReferenceSpec"
    work: Work[Job, Result]
    built: dict[str, Engine] | None  # this process's engines by name; None in a worker

    def __call__(self, job: Any) -> tuple[Any, list[SpotCheck]]:
        if isinstance(self.spec, _ReferenceSpec):
            return self.work(self._engine(REFERENCE), job)
        from mlx_dataprep.fastpath.spot_checks import answers

        try:
            engine = self._engine(self.spec.encoder)
            if isinstance(job, _Probes):
                return None, list(zip(job.probes, answers(engine, job.probes), strict=True))
            result, spot_checks = self.work(engine, job)
            asked = iter(answers(engine, [probe for probe, claim in spot_checks if claim is None]))
            return result, [(probe, next(asked) if claim is None else claim) for probe, claim in spot_checks]
        except (DataprepError, MemoryError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            raise EngineMismatch(f"refuses this tokenizer ({first_line(error, 80)})") from None

    def _engine(self, name: str) -> Engine:
        if self.built is None:
            if not _WORKER_ENGINE or _WORKER_ENGINE[0][0] != self.spec:
                _WORKER_ENGINE[:] = [(self.spec, self.spec.build())]
            return _WORKER_ENGINE[0][1]
        if name not in self.built:
            self.built[name] = self.spec.build()
        return self.built[name]
