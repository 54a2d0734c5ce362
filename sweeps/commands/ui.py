"""`sweepwright ui`: the MLflow UI on a sweep's own store."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from filelock import Timeout

from sweeps.folder.manifest import load_manifest
from sweeps.folder.recorder import Recorder
from sweeps.folder.results import Mirrored
from sweeps.folder.storage import Storage, load_results, open_storage, writer_lock
from sweeps.report.write import renew_report
from sweeps.tracking.experiment import find_experiment
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.store import QUIET, client_for, follow_move, own_store
from sweeps.tracking.view import runs_link
from trainables.errors import InputError, SweepError

_START_SECONDS = 180
# Ends the server's processes when its standard input closes, as it does however this process ends.
_TETHERED = 'exec 3<&0; (read _ <&3; kill 0) & exec "$@" 3<&- </dev/null'


def _filled_store(storage: Storage) -> str:
    """The experiment's id in the folder's own store, which is first brought up to date."""
    folder = storage.folder
    manifest, uri = load_manifest(folder), own_store(folder)
    try:
        with writer_lock(folder).acquire(blocking=False):
            results = load_results(folder)
            follow_move(folder)
            renew_report(folder, storage.uri)
            mirror = Mirror(uri, manifest, storage)
            mirror.update(results if storage.uri else results.as_left())  # we hold its writer's lock
    except Timeout:
        found = (folder / "mlflow.db").exists() and find_experiment(client_for(uri), manifest, None)
        if not found:
            raise InputError(
                f"The sweep in {folder} is running, and has only just started or tracks to another store."
            ) from None
        return found
    stored = {"": results.mlflow_run_id} | {trial.id: trial.mlflow_run_id for trial in results.all_trials}
    if not (storage.uri or results.tracking_uri) and not stored.items() <= mirror.run_ids.items():
        with (
            contextlib.suppress(InputError),
            storage.claimed(),
        ):  # a sweep that has just started notes them itself
            recorder = Recorder(manifest, storage)
            recorder.note_tracking(Mirrored(mirror.experiment_id, mirror.run_ids))
            recorder.save()
    return mirror.experiment_id


def _free_port(wanted: int | None) -> int:
    for port in [wanted] if wanted else [5000, 0]:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            return int(probe.getsockname()[1])
    raise InputError(f"--port {wanted} is taken. Choose another, or leave it out.")


@contextlib.contextmanager
def serving(where: str | Path, port: int | None) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """The link to open, once the server answers, and the server."""
    port = _free_port(port)
    storage = open_storage(where).to_read()  # SQLite cannot live on S3, so it is beside the local copy
    experiment_id, address = _filled_store(storage), f"http://127.0.0.1:{port}"
    command = ["sh", "-c", _TETHERED, "sh", sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
    command += ["--backend-store-uri", own_store(storage.folder), "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command,
            env=environment,
            cwd=storage.folder,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as server,
    ):
        if not _answers(server, address):
            log.seek(0)
            said = log.read().decode(errors="replace").strip()[-2000:]
            raise SweepError(f"The MLflow server did not start.\n{said}")
        yield runs_link(address, experiment_id), server


def _answers(server: subprocess.Popen[bytes], address: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(f"{address}/health", timeout=2):
            return True
        time.sleep(0.25)
    return False
