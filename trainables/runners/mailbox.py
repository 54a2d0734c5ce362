"""How the train runner and its workers talk.

`ray.train.report` would not do: it is polled every two seconds, which would set the loop's pace, and
nothing can answer it.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import ray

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
    """On the caller's node, so that they outlive a worker's."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(_Queues).options(num_cpus=0, label_selector=here).remote()


@dataclass(frozen=True)
class Mailbox:
    queues: Any
    name: str

    def put(self, item: Any) -> None:
        ray.get(self.queues.put.remote(self.name, item))

    def get(self, seconds: float | None) -> Any:
        return ray.get(self.queues.get.remote(self.name, seconds))
