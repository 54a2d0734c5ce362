"""Starting a local Ray on a machine that may be too busy for Ray's time limits."""

import contextlib
import socket
import sys
from collections.abc import Callable
from functools import partialmethod
from pathlib import Path
from typing import Any

import psutil

from trainables.errors import SweepError, without_secrets
from trainables.faults import is_disk_full

TRIES = 3
# The limits that Ray lets us raise. Its own are 10 to 60 seconds.
PATIENCE = {
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    # The raylet's first try to reach its own object store comes too early, and it would wait a second.
    "RAY_raylet_client_connect_timeout_milliseconds": "50",
    "RAY_raylet_client_num_connect_attempts": "2400",
}
_NOT_IN_USE = -1  # as a port
_AGENT_FLAG = "--dashboard_agent_command="
_IDLE_AGENT = f"{_AGENT_FLAG}/bin/sh -c cat"  # the raylet needs one that lives, and holds its input open
_LOGS = ("gcs_server.*", "*agent.*", "raylet.*")
_LOG_LINES = 100


def start_ray(scratch: Path, may_retry: Callable[[], bool], **options: Any) -> None:
    """Call `ray.init` with its files in `scratch`, and try again if it fails.

    Before each new try, Ray's logs go to standard error.
    """
    import ray

    _leave_out_dashboard_agent()
    ours = set(psutil.Process().children(recursive=True))
    for tried in range(1, TRIES + 1):
        try:
            ray.init(_temp_dir=str(scratch), **options)
            return
        except Exception as error:  # a start that timed out raises this very class
            ray.shutdown()
            for process in set(psutil.Process().children(recursive=True)) - ours:  # Ray has lost hold of them
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            if is_disk_full(error):
                raise
            if tried == TRIES or not may_retry():
                cause = str(error).strip().partition("\n")[0]
                raise SweepError(f"Ray did not start, in {tried} of {TRIES} tries: {cause}") from error
            print(ray_logs(scratch), f"Ray did not start: {error}", sep="\n", file=sys.stderr)
        _choose_runtime_env_port()


def _leave_out_dashboard_agent() -> None:
    """Replace Ray's dashboard agent with an idle process.

    Nothing here calls the agent, and its imports take a second, or too long on a busy machine. The raylet
    crashes unless each of its two agents names its ports within 15 seconds, so we answer for this one.
    """
    from ray._private import services, utils
    from ray._private.node import Node
    from ray._raylet import (  # type: ignore[attr-defined]
        DASHBOARD_AGENT_LISTEN_PORT_NAME,
        METRICS_AGENT_PORT_NAME,
        METRICS_EXPORT_PORT_NAME,
        persist_port,
    )

    start_raylet, start_process = Node.start_raylet, services.start_ray_process

    def answer_and_start(node: Any, *arguments: Any, **options: Any) -> None:
        for name in (METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME, DASHBOARD_AGENT_LISTEN_PORT_NAME):
            persist_port(node.get_session_dir_path(), node.node_id, name, _NOT_IN_USE)
        start_raylet(node, *arguments, **options)

    def start_without_agent(command: list[str], *arguments: Any, **options: Any) -> Any:
        command = [_IDLE_AGENT if word.startswith(_AGENT_FLAG) else word for word in command]
        return start_process(command, *arguments, **options)

    Node.start_raylet, services.start_ray_process = answer_and_start, start_without_agent
    utils.get_dashboard_dependency_error = lambda: None  # it would import all that the agent needs


def _choose_runtime_env_port() -> None:
    """Choose the port of Ray's runtime environment agent, so that the raylet waits for neither agent.

    The first try does without this, since another program might take the port.
    """
    from ray._private.parameter import RayParams

    with socket.create_server(("127.0.0.1", 0)) as free:
        RayParams.__init__ = partialmethod(RayParams.__init__, runtime_env_agent_port=free.getsockname()[1])


def ray_logs(scratch: Path) -> str:
    """The ends of the logs of Ray's own processes, which are removed with `scratch`."""
    logs = scratch / "session_latest" / "logs"
    parts = []
    for path in (path for pattern in _LOGS for path in sorted(logs.glob(pattern))):
        if lines := path.read_text(errors="replace").splitlines()[-_LOG_LINES:]:
            parts += [f"--- The end of Ray's {path.name} ---", *lines]
    return without_secrets("\n".join(parts))
