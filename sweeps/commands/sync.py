"""`sweepwright sync` and `sweeps.sync`: filling an MLflow store from a sweep's folder."""

from pathlib import Path

from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Mirrored
from sweeps.folder.storage import load_results, open_storage
from sweeps.report.write import renew_report
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.store import check_store, describe_failure, follow_move, public_uri, store_uri
from sweeps.tracking.team import for_team
from trainables.errors import InputError, SweepError, without_secrets


def sync(folder: str | Path, to: str | None = None) -> str:
    """Bring the MLflow store at the URI `to` up to date, and return the id of the sweep's run there.

    By default it is the store that the sweep last tracked to. Nothing is ever added twice.
    """
    storage = open_storage(folder)
    manifest = storage.manifest()
    with storage.claimed():
        results = load_results(storage.folder)
        given = to or results.tracking_uri
        if storage.uri and not given:
            raise InputError(f"{storage} has no store of its own. Name one with --to, or use sweepwright ui.")
        uri = store_uri(given, storage, Path.cwd(), "--to")
        follow_move(storage.folder)
        if given:
            check_store(uri, "--to" if to else "The sweep's store", "Name another with --to.")
        renew_report(storage.folder, storage.uri)
        is_team_store = bool(manifest.team_store and manifest.team_store.uri == public_uri(uri))
        try:
            mirror = Mirror(uri, for_team(manifest) if is_team_store else manifest, storage)
            mirror.update(results.as_left())  # its driver is gone, since we hold the claim
        except InputError:
            raise
        except Exception as error:  # each kind of store has errors of its own
            raise SweepError(f"{without_secrets(uri)} was not filled: {describe_failure(error)}.") from error
        if is_team_store or (given and public_uri(uri)) == results.tracking_uri:
            recorder = Recorder(manifest, storage)
            recorder.note_tracking(Mirrored(mirror.experiment_id, mirror.run_ids, is_team_store))
            recorder.stop()
        return mirror.run_ids[""]
