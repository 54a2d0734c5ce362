"""Configures Ray, and joins a cluster or starts a local Ray that listens on loopback and contacts nobody."""

import os
import secrets
import site
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sweeps.driver.fork_server import forking_runtime_env
from sweeps.driver.ray_start import PATIENCE, start_ray
from sweeps.resources.cluster import joined, leave_ray
from sweeps.resources.placement import Placement
from sweeps.resources.ray_job import job_runtime_env
from trainables import HEAP_SETTINGS
from trainables.runners import USER_HOME
from trainables.storage.cache import cache_root

# A Unix socket's path holds 107 bytes, of which Ray's session folder and socket name take about 66.
_LONGEST_TEMP = 26


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a temporary folder whose path is short enough for Ray's Unix sockets."""
    usual = tempfile.gettempdir()
    parent = usual if len(os.fsencode(usual)) <= _LONGEST_TEMP else "/tmp"
    return tempfile.TemporaryDirectory(prefix="sw-", dir=parent, ignore_cleanup_errors=True)


# For the workers, wherever they run.
WORKER_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process for each run, whose news we do not read
    "TOKENIZERS_PARALLELISM": "false",
    **HEAP_SETTINGS,
}


def ray_environment(*, on_cluster: bool, offline: bool) -> dict[str, str]:
    """Return the environment for the process that will start Ray or join it.

    Ray reads most of these variables when it is imported, so they must be set before that.
    """
    from huggingface_hub.constants import HF_HOME

    anywhere = WORKER_ENVIRONMENT | {
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_COLOR_PREFIX": "0",
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }
    if on_cluster:
        return dict(os.environ) | anywhere
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return (PATIENCE | inherited | anywhere) | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        # Workers that are started ahead lack Tune's runtime environment, and would never be used.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        **({"HF_HUB_OFFLINE": "1"} if offline else {}),  # all was fetched before, but for a trainer's needs
        # Ray's processes get a scratch home, so pin all that is found through the real one.
        USER_HOME: str(Path.home()),
        "HF_HOME": HF_HOME,
        "SWEEPWRIGHT_CACHE": str(cache_root()),
        "PYTHONUSERBASE": site.getuserbase(),
    }


@contextmanager
def local_ray(placement: Placement, scratch: Path, may_retry: Callable[[], bool]) -> Iterator[None]:
    # Ray asks three clouds' metadata addresses where it runs, unless this file in its home says so.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ |= {"HOME": str(scratch), "OMP_NUM_THREADS": str(placement.threads)}
    _leave_out_idle_helpers()
    _stop_without_waiting()
    try:
        start_ray(
            scratch,
            may_retry,
            address="local",
            num_cpus=placement.threads * placement.workers * placement.at_once,
            num_gpus=placement.whole_gpus,
            resources={"TPU": 0},  # finding one would ask a metadata address too
            include_dashboard=False,
            object_store_memory=100 * 2**20,  # only records pass through it
            runtime_env=forking_runtime_env(scratch),
        )
    finally:
        os.environ["HOME"] = os.environ[USER_HOME]
    try:
        yield
    finally:
        leave_ray()


def _leave_out_idle_helpers() -> None:
    """Keep Ray from starting its autoscaler and its API server.

    They do nothing here and cost 2 s to start and stop, and `ray.init` has no switch for them.
    """
    from ray._private.node import Node

    Node.start_monitor = Node.start_api_server = lambda *_, **__: None  # the autoscaler; usage statistics


def _stop_without_waiting() -> None:
    """Have `ray.shutdown` kill Ray's processes at once. They hold nothing, and it would wait a second."""
    from ray._private.node import Node

    kill = Node.kill_all_processes
    Node.kill_all_processes = lambda node, **options: kill(node, **options | {"allow_graceful": False})


def ray_for(
    placement: Placement, scratch: Path, may_retry: Callable[[], bool]
) -> AbstractContextManager[None]:
    if not placement.on_cluster:
        return local_ray(placement, scratch, may_retry)
    given = job_runtime_env().get("env_vars", {})  # Ray refuses a second value for any of these
    return joined(runtime_env={"env_vars": {k: v for k, v in WORKER_ENVIRONMENT.items() if k not in given}})
