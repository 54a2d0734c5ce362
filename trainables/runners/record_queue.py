"""Between a trial's thread and the one that hands its records to the driver, so that neither waits."""

import threading
from collections.abc import Callable

from trainables.kinds import kind_of
from trainables.training.job import Job, Outbox, Record
from trainables.training.trial_files import CurvePoint


class RecordQueue(Outbox):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._changed = threading.Condition()
        self._unstored: list[Record] = []  # the first `_taken` of these have gone to the driver
        self._taken, self._closed = 0, False
        self._checkpoints = kind_of(job.settings.method, job.trainer).has_checkpoints
        self.last = Record()
        self.before_put: Callable[[], None] | None = None

    def put(self, record: Record) -> None:
        if self.before_put:
            self.before_put()
        with self._changed:
            self._unstored.append(record)
            self.last = record
            self._changed.notify()

    def close(self) -> None:
        """No record will follow."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[Record]:
        """Waits for new records; none once it is closed. Asking again means that the driver has the last."""
        with self._changed:
            saved = [
                n for n, record in enumerate(self._unstored[: self._taken], 1) if record.before_checkpoint
            ]
            stored = max(saved, default=0) if self._checkpoints else self._taken
            del self._unstored[:stored]
            self._taken -= stored
            self._changed.wait_for(lambda: len(self._unstored) > self._taken or self._closed)
            new, self._taken = self._unstored[self._taken :], len(self._unstored)
            return new

    def unstored_points(self) -> list[CurvePoint]:
        with self._changed:
            return [point for record in self._unstored for point in record.points]
