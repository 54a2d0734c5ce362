"""The team's MLflow, which the environment names. A sweep is mirrored there, beside its own store."""

import json
import os
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from sweeps.folder.manifest import SweepManifest, TeamStore
from sweeps.folder.storage import Storage
from sweeps.tracking.store import public_uri, store_uri
from trainables.errors import InputError

_URI, _EXPERIMENT = "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"
_ASKING_SECONDS = 2


class Mirroring(NamedTuple):
    store: TeamStore | None = None  # for the manifest
    uri: str | None = None  # for this start, with its credentials
    note: str | None = None


def mirroring(manifest: SweepManifest, earlier: SweepManifest | None, storage: Storage) -> Mirroring:
    """A sweep keeps the store that it began with, or the lack of one. `tracking.uri` overrules both."""
    tracking, kept = manifest.sweep.tracking, earlier.team_store if earlier else None
    if tracking.uri or not (os.environ.get(_URI) or kept):
        return Mirroring(kept)
    try:
        uri = _named_uri(storage)
    except InputError as error:
        if not kept:
            return Mirroring(note=f"The sweep is not mirrored. {error}")
        uri = None
    if earlier and not kept:
        return Mirroring(note=f"The sweep began without {_URI}. To copy it there, use sweepwright sync --to.")
    experiment = tracking.experiment or os.environ.get(_EXPERIMENT) or manifest.sweep.name
    store = kept or TeamStore(uri=public_uri(str(uri)), experiment=experiment)
    note = f"The sweep is mirrored to {store.uri}, in the experiment {store.experiment}, as {_URI} asked."
    return Mirroring(store, uri if uri and public_uri(uri) == store.uri else store.uri, note)


def for_team(manifest: SweepManifest) -> SweepManifest:
    """The manifest with the experiment that the sweep has in the team's store."""
    assert manifest.team_store is not None
    tracking = manifest.sweep.tracking.model_copy(update={"experiment": manifest.team_store.experiment})
    return manifest.having(sweep=manifest.sweep.model_copy(update={"tracking": tracking}))


def _named_uri(storage: Storage) -> str:
    uri = store_uri(os.environ.get(_URI, ""), storage, Path.cwd(), _URI)
    if _is_a_sweeps_store(uri, storage):
        raise InputError(f"{_URI} is {public_uri(uri)}, which is a sweep's own store.")
    return uri


def _is_a_sweeps_store(uri: str, storage: Storage) -> bool:
    """`mlflow.set_tracking_uri` sets the variable, and users call it to load an earlier sweep's model."""
    if uri.startswith("sqlite:///"):
        file = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])).resolve()
        is_sweep = file.parent == storage.folder.resolve() or (file.parent / "sweep.json").exists()
        return file.name == "mlflow.db" and is_sweep
    if uri.startswith(("http://127.0.0.1:", "http://localhost:")):  # perhaps `sweepwright ui`
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        search = f"{uri.rstrip('/')}/api/2.0/mlflow/experiments/search?max_results=10"
        with suppress(OSError, ValueError, KeyError), direct.open(search, timeout=_ASKING_SECONDS) as answer:
            places = [unquote(one["artifact_location"]) for one in json.load(answer)["experiments"]]
            return any(
                Path(place.removeprefix("file://")).with_name("sweep.json").exists()
                for place in places
                if place.startswith("file://")
            )
    return False
