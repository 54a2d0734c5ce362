import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cluster.nodes import Cluster, make_bridge
from tests.cluster.servers import BRIDGE, S3_ENVIRONMENT, postgresql, s3_server
from tests.mlflow_server import mlflow_server

SECRETS = {"HF_TOKEN": "hf_not-a-real-token-3021", "MLFLOW_TRACKING_TOKEN": "tracking-token-8852"}


@pytest.fixture(scope="session", autouse=True)
def _network():
    make_bridge()
    os.environ.update(S3_ENVIRONMENT | SECRETS)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as client:
        yield client


@pytest.fixture(scope="session")
def tracking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracking")
    with postgresql(folder) as database, mlflow_server(folder, BRIDGE, 5000, database):
        yield f"http://{BRIDGE}:5000"


@pytest.fixture(scope="session")
def cluster(request):
    """A head with no workers yet. After a failure its folder stays, with each node's logs."""
    folder = Path(tempfile.mkdtemp(prefix="swc", dir="/tmp"))  # short, for Ray's sockets
    started = Cluster(folder)
    yield started
    started.close()
    if not request.session.testsfailed:
        shutil.rmtree(folder)
