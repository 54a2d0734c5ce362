"""The writer to an MLflow store: a thread beside the sweep, so that training never waits for the store."""

import contextlib
import shlex
import threading
import traceback
from collections import deque

from sweeps.folder.manifest import SweepManifest
from sweeps.folder.results import Behind, Mirrored
from sweeps.folder.storage import Storage, load_results
from sweeps.tracking.experiment import DeletedExperimentError
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.store import describe_failure, own_store, public_uri
from sweeps.tracking.team import for_team
from trainables.errors import without_secrets

_ROUND_SECONDS = 3.0


class Writer:
    """Without a `uri` it writes nothing."""

    def __init__(
        self, manifest: SweepManifest, storage: Storage, uri: str | None, *, is_team_store: bool = False
    ) -> None:
        self._manifest = for_team(manifest) if is_team_store else manifest
        self._storage, self._uri, self._is_team_store = storage, uri, is_team_store
        self.stored_uri = public_uri(uri) if uri and uri != own_store(storage.folder) else None
        self._mirror: Mirror | None = None
        self._trouble: str | None = None  # the kind that was last reported
        self._news: deque[Mirrored | Behind] = deque()
        self._ending, self._wanted = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True)

    def news(self) -> list[Mirrored | Behind]:
        """How the rounds since the last call went, for the recorder."""
        return [self._news.popleft() for _ in range(len(self._news))]

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def hurry(self) -> None:
        self._wanted.set()

    def finish(self) -> None:
        """The last round, with the artifacts."""
        self._ending.set()
        self.hurry()
        if self._thread.is_alive():
            self._thread.join()
        self._round(last=True)

    def _keep_up(self) -> None:
        while not self._ending.is_set():
            self._round(last=False)
            self._wanted.wait(_ROUND_SECONDS)
            self._wanted.clear()

    def _round(self, *, last: bool) -> None:
        if self._uri is None:
            return
        try:
            self._mirror = self._mirror or Mirror(self._uri, self._manifest, self._storage)
            # From the file, not from the object that the sweep is changing.
            self._mirror.update(load_results(self._storage.folder), artifacts=last)
        except Exception as error:  # each kind of store has errors of its own
            # A call may have taken effect before it failed, so ask the store again next time.
            self._mirror = None
            trouble = "deleted" if isinstance(error, DeletedExperimentError) else "down"
            if trouble != self._trouble:
                self._trouble = trouble
                to = f" --to {shlex.quote(public_uri(self._uri))}" if self._is_team_store else ""
                behind = (
                    f"MLflow is behind: {without_secrets(self._uri)} gave {describe_failure(error)}. "
                    f"It catches up when it answers again, or later with sweepwright sync{to}."
                )
                self._news.append(Behind(str(error) if trouble == "deleted" else behind, self._is_team_store))
                with contextlib.suppress(OSError):  # the log's disk may be the one that is full
                    print(without_secrets(traceback.format_exc()))
        else:
            self._news.append(Mirrored(self._mirror.experiment_id, self._mirror.run_ids, self._is_team_store))
            self._trouble = None


def writers_for(
    manifest: SweepManifest, storage: Storage, uri: str | None, team_uri: str | None
) -> list[Writer]:
    """The first is for the sweep's own store."""
    team = [Writer(manifest, storage, team_uri, is_team_store=True)] if team_uri else []
    return [Writer(manifest, storage, uri), *team]
