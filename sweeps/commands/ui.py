"""`sweepwright ui`: the MLflow UI on a sweep's own store."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from filelock import Timeout

from sweeps.folder.manifest import load_manifest
from sweeps.folder.storage import Storage, load_results, open_storage, writer_lock
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.store import QUIET, client_for, follow_move, own_store
from sweeps.tracking.view import runs_link
from trainables.errors import InputError, SweepError

_START_SECONDS = 180


def _filled_store(storage: Storage) -> str:
    """The experiment's id in the folder's own store, which is first brought up to date."""
    folder = storage.folder
    manifest, uri = load_manifest(folder), own_store(folder)
    try:
        with writer_lock(folder).acquire(blocking=False):
            results = load_results(folder)
            follow_move(folder)
            mirror = Mirror(uri, manifest, storage)
            mirror.update(results if storage.uri else results.as_left())  # we hold its writer's lock
            return mirror.experiment_id
    except Timeout:
        name = manifest.sweep.tracking.experiment or manifest.sweep.name
        found = (folder / "mlflow.db").exists() and client_for(uri).get_experiment_by_name(name)
        if not found:
            raise InputError(
                f"The sweep in {folder} is running, and has only just started or tracks to another store."
            ) from None
        return str(found.experiment_id)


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
    folder, experiment_id = storage.folder, _filled_store(storage)
    address, log_path = f"http://127.0.0.1:{port}", folder / "ui.log"
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", own_store(folder)]
    # One worker and no job runners: MLflow's defaults start 16 processes and take 2.5 GB.
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with log_path.open("wb") as log:
        server = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
    try:
        _wait_for(server, address, log_path)
        yield runs_link(address, experiment_id), server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _wait_for(server: subprocess.Popen[bytes], address: str, log_path: Path) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(f"{address}/health", timeout=2):
            return
        time.sleep(0.25)
    raise SweepError(f"The MLflow server did not start. See {log_path}.")
