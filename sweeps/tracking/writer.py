"""The one writer to MLflow: a thread beside the sweep, so that training never waits for the store."""

import contextlib
import threading
import traceback

from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Results, load_results
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.model import prepare_logging
from sweeps.tracking.store import describe_failure, own_store, public_uri
from trainables.errors import without_secrets

_ROUND_SECONDS = 3.0
_BEHIND = "MLflow is behind"


def note_caught_up(results: Results, mirror: Mirror) -> None:
    for warning in [warning for warning in results.warnings if warning.startswith(_BEHIND)]:
        results.warnings.remove(warning)
    run_ids = mirror.run_ids
    results.mlflow_experiment_id, results.mlflow_run_id = mirror.experiment_id, run_ids.get("")
    for trial in results.trials:
        trial.mlflow_run_id = run_ids.get(trial.id)


class Writer:
    """Without a `uri` it writes nothing."""

    def __init__(self, recorder: Recorder, uri: str | None) -> None:
        self._recorder, self._uri = recorder, uri
        recorder.results.tracking_uri = public_uri(uri) if uri and uri != own_store(recorder.folder) else None
        self._mirror: Mirror | None = None
        self._ending, self._wanted = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True)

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
        self._recorder.save()

    def _keep_up(self) -> None:
        while not self._ending.is_set():
            self._round(last=False)
            if self._mirror:
                prepare_logging()
            self._wanted.wait(_ROUND_SECONDS)
            self._wanted.clear()

    def _round(self, *, last: bool) -> None:
        if self._uri is None:
            return
        recorder = self._recorder
        try:
            self._mirror = self._mirror or Mirror(self._uri, recorder.manifest, recorder.storage)
            # From the file, not from the object that the sweep is changing.
            self._mirror.update(load_results(recorder.folder), artifacts=last)
        except Exception as error:  # each kind of store has errors of its own
            # A call may have taken effect before it failed, so ask the store again next time.
            self._mirror = None
            if not any(warning.startswith(_BEHIND) for warning in recorder.results.warnings):
                recorder.warn(
                    f"{_BEHIND}: {without_secrets(self._uri)} gave {describe_failure(error)}. "
                    "It catches up when it answers again, or later with sweepwright sync."
                )
                with contextlib.suppress(OSError):  # the log's disk may be the one that is full
                    print(without_secrets(traceback.format_exc()))
            return
        note_caught_up(recorder.results, self._mirror)
