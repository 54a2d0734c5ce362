"""What each Ray Train worker does: join its group, then train the jobs that come."""

import asyncio
import os
import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil
import ray

from trainables.runners.record_queue import RecordQueue
from trainables.runners.worker import enter_worker
from trainables.training.job import Job, Record

if TYPE_CHECKING:
    from trainables.training.process_group import ProcessGroup

# Any other order is a job, or the thresholds with which the present one goes on.
END, GIVE_WAY = "end", "give way"


class _Queues:
    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def put(self, name: str, item: Any) -> None:
        self._queues[name].put_nowait(item)

    async def get(self, name: str, seconds: float | None) -> Any:
        try:
            return await asyncio.wait_for(self._queues[name].get(), seconds)
        except TimeoutError:
            return None


def open_queues() -> Any:
    """Start the actor that holds the queues. It is on the caller's node, to outlive a worker's node."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(_Queues).options(num_cpus=0, label_selector=here).remote()


@dataclass(frozen=True)
class Mailbox:
    """A mailbox is one named queue between the runner and its workers. `get` returns None on a timeout."""

    queues: Any
    name: str

    def put(self, item: Any) -> None:
        ray.get(self.queues.put.remote(self.name, item))

    def get(self, seconds: float | None) -> Any:
        return ray.get(self.queues.get.remote(self.name, seconds))


# Tune may keep an idle runner for good. Its workers leave, since a trial may be waiting for their place.
IDLE_SECONDS = 30


def breaks_group(record: Record, workers: int) -> bool:
    """Say whether the workers must be replaced after this record.

    After a failure the others may be stuck in a collective call, or the device may be unusable.
    """
    if record.interrupted == "time_limit":
        return False
    return record.status == "failed" or (record.status == "out_of_memory" and workers > 1)


def serve(config: dict[str, Mailbox]) -> None:
    """Train one job after another on this worker, until told to end or left idle."""
    enter_worker()
    from trainables.runners.staging import run_staged
    from trainables.training.trial_model import ModelCache

    orders, records = config["orders"], config["records"]
    group, cache = _join_group(), ModelCache()
    order = group.from_lead(partial(orders.get, IDLE_SECONDS))
    with ThreadPoolExecutor(1, "courier") as courier:
        while isinstance(order, Job):
            queue = RecordQueue(order)
            delivery = courier.submit(
                _deliver if group.leads else _discard, queue, orders, records, group.size
            )
            run_staged(order, queue, cache, group)
            if breaks_group(queue.last, group.size):
                delivery.result()
                if not group.leads:
                    records.put([queue.last])
                raise RuntimeError(queue.last.error)  # Ray Train then ends the others, and frees their place
            order = group.from_lead(delivery.result)


def _deliver(queue: RecordQueue, orders: Mailbox, records: Mailbox, workers: int) -> Any:
    """Send the lead's records and take orders, in a thread of its own so that training never waits.

    Returns the order that follows the trial.
    """
    try:
        while taken := queue.take():
            records.put(taken)
            if breaks_group(taken[-1], workers):
                break
            order = orders.get(None if taken[-1].status == "running" else IDLE_SECONDS)
            if order == GIVE_WAY:
                queue.save_and_stop()
            elif isinstance(order, dict):
                queue.thresholds = order
            else:
                return order
        return None
    finally:
        queue.stopped = True


def _discard(queue: RecordQueue, *_: object) -> None:
    """Drain the queue of a worker other than the lead, whose records say the same as the lead's."""
    while queue.take():
        pass


def _join_group() -> "ProcessGroup":
    """Set up torch.distributed on the network interface that Ray uses.

    Ray Train's own set-up would listen on every interface, and leave gloo to guess one.
    """
    import torch
    from ray.train import collective, get_context
    from torch import distributed

    from trainables.training.process_group import Distributed, ProcessGroup

    rank, size = get_context().get_world_rank(), get_context().get_world_size()
    if on_gpu := bool(ray.get_gpu_ids()) and torch.cuda.is_available():
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    if size == 1:
        return ProcessGroup()
    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if address in [known.address for known in addresses]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family) if rank == 0 else None
    host, port = collective.broadcast_from_rank_zero(listener and listener.getsockname()[:2])
    descriptor = listener.detach() if listener else None
    store = distributed.TCPStore(host, port, size, rank == 0, master_listen_fd=descriptor)  # type: ignore[attr-defined]
    distributed.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size)
    return Distributed()
