"""Keeps two sweeps from writing to one remote folder, where there are no file locks to do that."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sweeps.folder.heartbeat import heartbeat
from trainables.errors import SweepError
from trainables.storage.remote import Remote, RemoteError

CLAIMS = ".claims"
BEAT_SECONDS = 2
LAPSE_SECONDS = 15


class Lease:
    """A claim on a remote folder: a file that its holder keeps rewriting, and that lapses if it stops."""

    def __init__(self, remote: Remote, token: str | None = None) -> None:
        self._remote, self.token = remote, token or uuid.uuid4().hex
        self._name = f"{CLAIMS}/{self.token}"
        self._renewed_at = -float("inf")

    def take(self) -> bool:
        """Try to claim the folder, and return False if another holder is alive."""
        if (seen := self._lapsed(LAPSE_SECONDS)) is None:
            return False
        for name in seen:
            self._remote.remove(name)
        # Of two that write and then look, at least one sees the other.
        self._write()
        if self._others():
            self.release()
            return False
        return True

    def is_held(self) -> bool:
        """Return whether another holder is alive. This writes nothing, and may wait for a few beats."""
        return self._lapsed(3 * BEAT_SECONDS) is None

    def _lapsed(self, seconds: float) -> list[str] | None:
        """Return the other claims if none is renewed within `seconds`, and None as soon as one is.

        They are watched for changes instead of being dated, so no two clocks need to agree.
        """
        seen, deadline = self._others(), time.monotonic() + seconds
        while seen and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            now = self._others()
            if now.items() - seen.items():
                return None
            seen = now
        return list(seen)

    def _others(self) -> dict[str, bytes]:
        found = {name: self._remote.read(name) for name in self._remote.list(CLAIMS) if name != self._name}
        return {name: content for name, content in found.items() if content is not None}

    def _write(self) -> None:
        started = time.monotonic()
        self._remote.write(self._name, uuid.uuid4().bytes)
        self._renewed_at = started

    def _renew(self) -> None:
        if not self._remote.has(self._name):
            raise SweepError(f"Another sweepwright took over {self._remote.uri} while this one was cut off.")
        self._write()

    def check(self) -> None:
        """Raise `SweepError` if the claim was lost.

        Call this before writing: a holder that was silent for too long may have been replaced.
        """
        if time.monotonic() - self._renewed_at > LAPSE_SECONDS / 2:
            self._renew()

    @contextmanager
    def kept(self) -> Iterator[None]:

        def beat() -> None:
            with suppress(RemoteError, SweepError):  # `check` reports both
                self._renew()

        with heartbeat(beat, lambda: BEAT_SECONDS):
            yield

    def release(self) -> None:
        with suppress(RemoteError):  # then it lapses
            self._remote.remove(self._name)
