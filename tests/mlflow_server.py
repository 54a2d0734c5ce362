"""Real MLflow servers for tests."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from functools import partial
from pathlib import Path

import requests

from tests.commands import wait_until


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


@contextlib.contextmanager
def mlflow_server(folder, host, port, store):
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", store, "--workers", "1"]
    command += ["--host", host, "--port", str(port), "--artifacts-destination", str(folder / "artifacts")]
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with _running(command, folder, variables, f"http://{host}:{port}") as server:
        yield server


@contextlib.contextmanager
def model_server(folder, uri, store):
    """`mlflow models serve`, as a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", uri, "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # it looks for uvicorn there
    with _running(command, folder, {"MLFLOW_TRACKING_URI": store, "PATH": path}, f"http://127.0.0.1:{port}"):
        yield partial(requests.post, f"http://127.0.0.1:{port}/invocations", timeout=300)


@contextlib.contextmanager
def _running(command, folder, variables, url):
    environment = os.environ | variables
    with (folder / "server.log").open("ab") as log:
        server = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_until(lambda: answers(f"{url}/health"), server)
        yield server
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
