"""The Ray cluster that a job runs on: its nodes, those that it can add, and the checks made from them."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from sweeps.driver.local_ray import leave_ray
from sweeps.folder.storage import Storage
from sweeps.resources.placement import Node, Placement
from trainables.errors import InputError, SweepError, without_secrets
from trainables.runners import probes
from trainables.settings import Precision

_PATIENCE_SECONDS = 20


@contextmanager
def joined(**options: Any) -> Iterator[None]:
    import ray

    if ray.is_initialized():  # by the program that calls sweeps.run
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(address="auto", **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own exits at once
    try:
        yield
    finally:
        leave_ray()


@contextmanager
def surveyed() -> Iterator[list[Node]]:
    """The nodes that are there, and as many more as the autoscaler may add."""
    import ray

    with joined(logging_level=logging.ERROR, log_to_driver=False):
        alive = [node for node in ray.nodes() if node["Alive"]]
        nodes = [_node(node["Resources"], node["NodeID"], node["NodeManagerAddress"]) for node in alive]
        yield nodes + nodes_to_come(Path.home() / "ray_bootstrap_config.yaml", len(nodes) - 1)


def _node(resources: dict[str, float], node_id: str | None = None, address: str = "") -> Node:
    memory_mb = resources.get("memory", float("inf")) / 2**20
    return Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), memory_mb, node_id, address)


def nodes_to_come(launcher_file: Path, workers_now: int) -> list[Node]:
    """From the file that Ray's cluster launcher leaves on the head. Ray itself does not tell."""
    config = (launcher_file.exists() and yaml.safe_load(launcher_file.read_text())) or {}
    most = config.get("max_workers", 0)
    possible = [
        _node(kind.get("resources", {}))
        for name, kind in config.get("available_node_types", {}).items()
        for _ in range(kind.get("max_workers", 0 if name == config.get("head_node_type") else most))
    ]
    return sorted(possible, key=lambda node: (-node.gpus, -node.cores))[: max(0, most - workers_now)]


@dataclass(frozen=True)
class Findings:
    precision: Precision
    notes: list[str]


def check_from_workers(
    placement: Placement,
    storage: Storage,
    tracking_uri: str | None,
    deadline: float | None,
    say: Callable[[str], None],
) -> Findings:
    """Waits for a node that can train, then asks each such node whether it reaches the storage."""
    import ray

    def run(probe: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return ray.remote(max_calls=1)(probe).options(**options).remote(*arguments)

    def answer(task: Any, waiting_for: str) -> Any:
        if not ray.wait([task], timeout=_PATIENCE_SECONDS)[0]:
            say(f"Waiting for {waiting_for}.")
        try:
            return ray.get(task, timeout=deadline and max(deadline - time.time(), 1))
        except ray.exceptions.GetTimeoutError:
            raise SweepError(f"search.time_limit passed while waiting for {waiting_for}.") from None
        except ray.exceptions.RayTaskError as error:
            raise InputError(
                f"Sweepwright does not run on the workers: {str(error).strip().splitlines()[-1]}. "
                "They need the head's packages, and Sweepwright by --working-dir or sweepwright runtime-env."
            ) from None

    task = run(probes.precision_here, placement.device, num_cpus=placement.threads, num_gpus=placement.gpus)
    precision = answer(task, f"a node with {placement.describe_worker()} free")
    server = tracking_uri if tracking_uri and _is_shared_server(tracking_uri) else None
    notes = []
    with surveyed() as nodes, storage.marker() as marker:
        asked = {}
        for node in nodes:
            if node.id and node.room(placement.threads, placement.gpus):
                there = {"num_cpus": 0, "scheduling_strategy": _on(node.id)}
                asked[node] = run(probes.reach, storage.address, marker, server, **there)
        for node, task in asked.items():
            try:
                problem, tracks = answer(task, f"an answer from the node {node.address}")
            except ray.exceptions.RayError:
                notes.append(f"The node {node.address} left while it was being checked.")
                continue
            if problem:
                raise InputError(
                    f"--out {storage} cannot be used from the node {node.address}: {problem.rstrip('.')}. "
                    "Give a folder that all nodes mount, or an s3:// address that all have credentials for."
                )
            if not tracks:
                notes.append(
                    f"The node {node.address} cannot reach {without_secrets(str(server))}. "
                    "Tracking works all the same, since only the head writes to MLflow."
                )
    return Findings(precision, notes)


def _on(node_id: str) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def _is_shared_server(uri: str) -> bool:
    return uri.startswith("http") and urlsplit(uri).hostname not in ("localhost", "127.0.0.1", "::1")
