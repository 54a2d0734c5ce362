"""Numbers about a model before training, such as a reference's log-probabilities, kept in the cache.

A machine computes each once. They are added a few rows at a time, each time as a whole new file, so a kill
loses little and leaves nothing half written. Trials at once take turns, and skip what another has added.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from trainables.data.examples import TrialData
from trainables.hardware.devices import device_name
from trainables.methods import METHODS
from trainables.models.quantization.checkpoint import weights_identity
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource
from trainables.storage.cache import cache_root, content_key
from trainables.storage.files import replace_text
from trainables.training.job import Job
from trainables.training.process_group import ProcessGroup

FORMAT = 1
_ROWS_A_FILE = 256


class SharedStart:
    """A criterion's `Shared`. All workers call it together, and only the lead touches the files."""

    def __init__(self, job: Job, data: TrialData, group: ProcessGroup) -> None:
        self._job, self._data, self._group = job, data, group
        self._known: dict[str, float] = {}
        self._read: set[Path] = set()
        self.seconds: float | None = None  # spent computing, once it has been called

    def __call__(
        self, keys: Sequence[Sequence[str]], compute: Callable[[list[int]], Iterable[float]]
    ) -> dict[str, float]:
        group, self.seconds = self._group, self.seconds or 0.0
        lacking = group.from_lead(partial(self._lacking, keys, range(len(keys))))
        for start in range(0, len(lacking), _ROWS_A_FILE):
            with self._turn():
                places = group.from_lead(partial(self._lacking, keys, lacking[start : start + _ROWS_A_FILE]))
                if places:
                    began = time.perf_counter()
                    wanted = [key for place in places for key in keys[place]]
                    self._add(dict(zip(wanted, map(float, compute(places)), strict=True)))
                    self.seconds += time.perf_counter() - began
        return group.from_lead(lambda: {key: self._known[key] for row in keys for key in row})

    @cached_property
    def _folder(self) -> Path | None:
        """Named by all that decides how the model rounds. None if no other trial is known to start alike."""
        job, settings = self._job, self._job.settings
        method = METHODS[settings.method]
        if not self._group.leads or job.source is None or method.starts_by is None:
            return None
        files = tuple((path.name, path.stat().st_mtime_ns) for path in sorted(job.source.path.glob("*.*")))
        key = content_key(
            _identity(job.source, files),
            [self._data.fingerprint, self._data.tokenizer_fingerprint],
            Quantization.of(settings).model_dump(mode="json"),
            [settings.precision, method.is_adapter or settings.precision == "fp32"],  # how weights are held
            settings.model_dump(mode="json", include=set(method.starts_by)),
            [device_name(job.device), version("torch"), version("transformers")],
        )
        folder = cache_root() / f"reference-v{FORMAT}" / key
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._folder is None:
            yield
            return
        with FileLock(self._folder / ".lock"):
            yield

    def _lacking(self, keys: Sequence[Sequence[str]], places: Iterable[int]) -> list[int]:
        for path in sorted(set(self._folder.glob("*.json") if self._folder else ()) - self._read):
            self._read.add(path)
            try:
                self._known |= json.loads(path.read_bytes())["values"]
            except (ValueError, KeyError, TypeError, FileNotFoundError):
                path.unlink(missing_ok=True)  # what it held is computed again
        return [place for place in places if not all(key in self._known for key in keys[place])]

    def _add(self, values: dict[str, float]) -> None:
        """An answer may be in several rows. Its first value stays, so that every trial gets the same."""
        new = {key: value for key, value in values.items() if key not in self._known}
        self._known |= new
        if self._folder:
            self._read.add(path := self._folder / f"{uuid.uuid4().hex}.json")
            replace_text(path, json.dumps({"format": FORMAT, "values": new}))


@lru_cache(maxsize=8)
def _identity(source: ModelSource, files: object) -> str:
    """A worker reads a local model again only if its `files` have changed."""
    return f"{weights_identity(source)} in layout {source.layout}"
