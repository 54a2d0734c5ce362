import functools
import gc
import os
import sys
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
os.environ.pop("MLFLOW_TRACKING_URI", None)  # or every sweep of the tests would be mirrored there
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of many processes compiles our source again
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # test processes share the cores, so idle threads must not spin
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # torch.compile's scalar kernels build much sooner


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))
    os.environ["SWEEPWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("llama")` gives the `ModelSource` of a saved model with random weights."""
    from tests.tiny import save_tiny_model

    @functools.cache
    def build(architecture="gpt2"):
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture)

    return build


@pytest.fixture(scope="session")
def orphans():
    """Processes that must end by themselves. After a kill, Ray's agent takes a minute to give up."""
    from tests.commands import alive, wait_until

    yield (processes := [])
    wait_until(lambda: not alive(processes), seconds=90)


@pytest.fixture
def public_data():
    """The public data sets that CONTRIBUTING.md lists, from the folder in SWEEPWRIGHT_TEST_DATA."""
    folder = os.environ.get("SWEEPWRIGHT_TEST_DATA")
    if not folder:
        pytest.skip("SWEEPWRIGHT_TEST_DATA names no folder of public data sets")
    return Path(folder)


def pytest_collection_finish():
    if adapters := sys.modules.get("trainables.models.adapters"):
        adapters.import_peft()


def pytest_runtest_setup():
    """Each trial collects garbage. As in a warm worker, it need not walk the libraries to do it."""
    gc.collect()
    gc.freeze()
