"""The Ray cluster that a job runs on: its nodes, those that it can add, and the checks made from them."""

import gc
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from sweeps.resources.placement import Node, Placement
from trainables.errors import InputError, SweepError, without_secrets
from trainables.hardware.gpus import Gpu
from trainables.runners import probes
from trainables.settings import Precision

_PATIENCE_SECONDS = 20


@contextmanager
def joined(address: str = "auto", **options: Any) -> Iterator[None]:
    import ray

    if ray.is_initialized():  # by the program that calls sweeps.run
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, **options)
    except ConnectionError as error:
        raise InputError(f"The Ray cluster cannot be joined: {without_secrets(str(error))}") from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own exits at once
    try:
        yield
    finally:
        leave_ray()


@contextmanager
def surveyed(address: str) -> Iterator[list[Node]]:
    """The nodes that are there, and as many more as the autoscaler may add."""
    _refuse_unreachable(address)
    with joined(address, logging_level=logging.ERROR, log_to_driver=False):
        nodes = _nodes_alive()
        yield nodes + nodes_to_come(Path.home() / "ray_bootstrap_config.yaml", len(nodes) - 1)


def _refuse_unreachable(address: str) -> None:
    """Ray would try for minutes."""
    if address != "auto" and not probes.connects(f"//{address}"):
        raise InputError(f"resources.address: no Ray answers at {address}. Start it with ray start --head.")


def _nodes_alive() -> list[Node]:
    import ray

    return [_node(n["Resources"], n["NodeID"], n["NodeManagerAddress"]) for n in ray.nodes() if n["Alive"]]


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
class Workers:
    """Questions to the nodes that will train, for use inside `surveyed`. `say` tells of a long wait."""

    deadline: float | None
    say: Callable[[str], None]

    def hardware(self, placement: Placement) -> tuple[Precision, Gpu | None]:
        """Waits for a node that can train, and returns what `precision: auto` means there, and its GPU."""
        found: tuple[Precision, Gpu | None] | str = self.call(
            placement, probes.hardware_here, [placement.device]
        )
        if isinstance(found, str):
            raise InputError(f"On a node of the cluster, {found}")
        return found

    def call(self, placement: Placement, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """With the cores and the GPU of one worker."""
        task = _run(function, *arguments, num_cpus=placement.threads, num_gpus=placement.gpus)
        return self._answer(task, f"a node with {placement.describe_worker()} free")

    def check_reach(self, placement: Placement, out: str, marker: str, tracking_uri: str | None) -> list[str]:
        """Refuses an `out` in which a node does not see the file `marker`. Returns notes."""
        import ray

        server = tracking_uri if tracking_uri and _is_shared_server(tracking_uri) else None
        asked = {
            node: _run(probes.reach, out, marker, server, num_cpus=0, scheduling_strategy=_on(node.id))
            for node in _nodes_alive()
            if node.id and node.room(placement.threads, placement.gpus)
        }
        notes = []
        for node, task in asked.items():
            try:
                problem, tracks = self._answer(task, f"an answer from the node {node.address}")
            except ray.exceptions.RayError:
                notes.append(f"The node {node.address} left while it was being checked.")
                continue
            if problem:
                raise InputError(
                    f"--out {out} cannot be used from the node {node.address}: {problem.rstrip('.')}. "
                    "Give a folder that all nodes mount, or a storage address that all have credentials for."
                )
            if not tracks:
                notes.append(
                    f"The node {node.address} cannot reach {without_secrets(str(server))}. "
                    "Tracking works all the same, since only the head writes to MLflow."
                )
        return notes

    def _answer(self, task: Any, waiting_for: str) -> Any:
        import ray

        if not ray.wait([task], timeout=_PATIENCE_SECONDS)[0]:
            self.say(f"Waiting for {waiting_for}.")
        try:
            return ray.get(task, timeout=self.deadline and max(self.deadline - time.time(), 1))
        except ray.exceptions.GetTimeoutError:
            raise SweepError(f"The sweep's time ran out while waiting for {waiting_for}.") from None
        except ray.exceptions.RayTaskError as error:
            raise InputError(
                f"Sweepwright does not run on the workers: {str(error).strip().splitlines()[-1]}. "
                "They need the head's packages, and Sweepwright by --working-dir or sweepwright runtime-env."
            ) from None


def _run(probe: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    import ray

    return ray.remote(max_calls=1)(probe).options(**options).remote(*arguments)


def _on(node_id: str) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def _is_shared_server(uri: str) -> bool:
    return uri.startswith("http") and urlsplit(uri).hostname not in ("localhost", "127.0.0.1", "::1")


def leave_ray() -> None:
    """If another thread collects one of Ray's handles while Ray shuts down, Ray ends the whole process."""
    import ray

    collecting = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if collecting:
            gc.enable()
