"""A queue from the thread that trains to the thread that sends its records, so training never waits."""

import threading
from collections.abc import Callable

from trainables.kinds import kind_of
from trainables.training.job import Job, Outbox, Record
from trainables.training.trial_files import CurvePoint


class RecordQueue(Outbox):
    """This is the `Outbox` that the runners give a trial.

    It keeps each record until the driver is known to have stored it. A checkpoint includes the curve points
    of those that remain, so a kill leaves no gap in the curve.
    """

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
            self.last = self.last if record.scoring else record
            self._changed.notify()

    def close(self) -> None:
        """Mark that no record will follow, and wake a waiting `take`."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[Record]:
        """Wait for new records and return them. The list is empty once the queue is closed and drained.

        Calling this again confirms that the driver has received the previous ones.
        """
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
