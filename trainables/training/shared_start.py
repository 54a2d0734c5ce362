"""Numbers about a model before training, such as a reference's log-probabilities, kept in the cache.

A machine computes each once. They are added a few rows at a time, each time as a whole new file, so a kill
loses little and leaves nothing half written. Trials at once divide the rows among them.
"""

import json
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property, lru_cache, partial
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from trainables.data.examples import TrialData
from trainables.hardware.detection import device_name
from trainables.methods import METHODS
from trainables.models.quantization.checkpoint import weights_identity
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource
from trainables.storage.cache import cache_root, content_key
from trainables.storage.files import replace_text
from trainables.training.job import Job
from trainables.training.process_group import ProcessGroup

Keys = Sequence[Sequence[str]]  # by row
FORMAT = 1
_ROWS_A_WORKER = {"cpu": 8, "mps": 16, "cuda": 64}  # of one file: some seconds of work
_WAIT_SECONDS = 1


class SharedStart:
    """Implements a criterion's `Shared` with files in the cache.

    All workers call it together, and only the lead touches the files. `on_progress` gets the number of
    finished rows every few seconds, also while waiting for another trial, and may raise to stop.
    """

    def __init__(
        self, job: Job, data: TrialData, group: ProcessGroup, on_progress: Callable[[int], None] | None = None
    ) -> None:
        self._job, self._data, self._group, self._on_progress = job, data, group, on_progress
        self._known: dict[str, float] = {}
        self._read: set[Path] = set()
        self._rows_done = 0
        self.seconds: float | None = None  # spent computing, once it has been called

    def __call__(self, keys: Keys, compute: Callable[[list[int]], Iterable[float]]) -> dict[str, float]:
        group, self.seconds = self._group, self.seconds or 0.0
        size = _ROWS_A_WORKER[self._job.device] * group.size
        lacking = group.from_lead(partial(self._lacking, keys, range(len(keys))))
        # Cut from all the rows, so that trials which lack different ones still agree on the parts.
        parts = [range(len(keys))[at : at + size] for at in sorted({row - row % size for row in lacking})]
        self._rows_done += len(keys) - sum(map(len, parts))
        waiting = deque((part, 0) for part in parts)
        while waiting:
            part, patience = waiting.popleft()
            with ExitStack() as held:
                places = group.from_lead(partial(self._claim, held, keys, part, patience))
                if places:
                    began = time.perf_counter()
                    wanted = [key for place in places for key in keys[place]]
                    self._add(dict(zip(wanted, map(float, compute(places)), strict=True)))
                    self.seconds += time.perf_counter() - began
            if places is None:
                waiting.append((part, _WAIT_SECONDS))
            else:
                self._rows_done += len(part)
            if self._on_progress:
                self._on_progress(self._rows_done)
        return group.from_lead(lambda: {key: self._known[key] for row in keys for key in row})

    @cached_property
    def _folder(self) -> Path | None:
        """The cache folder, named by everything that affects how the untrained model rounds.

        It is None on all workers but the lead, and when no other trial is known to start from the same model.
        """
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

    def _claim(self, held: ExitStack, keys: Keys, part: range, patience: float) -> list[int] | None:
        """Lock `part` and return its rows that are left to compute, or None if another trial holds it."""
        if self._folder:
            name = content_key(keys[part[0]])[:2]  # few files. Parts that share one only wait a turn
            try:
                held.enter_context(FileLock(self._folder / f".{name}.lock", patience))
            except Timeout:
                return None
        return self._lacking(keys, part)

    def _lacking(self, keys: Keys, places: Iterable[int]) -> list[int]:
        self._read_new_files()
        return [place for place in places if not all(key in self._known for key in keys[place])]

    def _read_new_files(self) -> None:
        for path in sorted(set(self._folder.glob("*.json") if self._folder else ()) - self._read):
            self._read.add(path)
            try:
                self._known |= json.loads(path.read_bytes())["values"]
            except (ValueError, KeyError, TypeError, FileNotFoundError):
                path.unlink(missing_ok=True)  # what it held is computed again

    def _add(self, values: dict[str, float]) -> None:
        """Store new values. A key that is known keeps its first value, so that every trial gets the same."""
        with FileLock(self._folder / ".lock") if self._folder else nullcontext():
            self._read_new_files()
            new = {key: value for key, value in values.items() if key not in self._known}
            self._known |= new
            if self._folder:
                self._read.add(path := self._folder / f"{uuid.uuid4().hex}.json")
                replace_text(path, json.dumps({"format": FORMAT, "values": new}))


@lru_cache(maxsize=8)
def _identity(source: ModelSource, files: object) -> str:
    """Identify a model's weights. `files` only keys the cache, so a changed model is read again."""
    return f"{weights_identity(source)} in layout {source.layout}"
