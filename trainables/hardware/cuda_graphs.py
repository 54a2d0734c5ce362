"""CUDA graphs: a pass's kernels are recorded once, and then launched again without Python.

A recording holds the addresses of its tensors, and whatever Python decided while it was made. So the work
must read its input from tensors that stay in place, write its results to such tensors, and never wait for
the GPU. It must have run once before, so that nothing that lasts is first made inside the recording.
"""

import time
from collections.abc import Callable, Hashable
from functools import cache

import torch


@cache
def _stream(use: str) -> torch.cuda.Stream:
    """cuBLAS has one workspace for each stream, which torch frees with any graph that was recorded on it."""
    return torch.cuda.Stream()


class Graphs:
    """Recordings that run one after another, and so share their memory. No other work can use it."""

    def __init__(self, use: str) -> None:
        self._use, self.seconds = use, 0.0  # of recording
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._owner: torch.cuda.CUDAGraph | None = None  # the memory goes with the last graph that has it

    def run(self, name: Hashable, work: Callable[[], object]) -> None:
        """Replay `name`, which is first recorded from `work` if it is new."""
        if name not in self._graphs:
            began = time.perf_counter()
            if self._owner is None:
                torch.cuda.empty_cache()  # the allocator cannot give memory back during a recording
                self._owner = self._recorded(lambda: torch.zeros(1, device="cuda"))
            self._graphs[name] = self._recorded(work)
            self.seconds += time.perf_counter() - began
        self._graphs[name].replay()

    def _recorded(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would also wait for the GPU and empty the allocator's cache, every time.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_stream(self._use)):
            graph.capture_begin(self._owner.pool() if self._owner else None, "thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def forget(self) -> None:
        """Drop the recordings, and keep their memory for the next ones."""
        if self._graphs:
            torch.cuda.synchronize()
            self._graphs.clear()

    def close(self) -> None:
        if self._owner is not None:
            self.forget()
            self._owner = None
            torch.cuda.empty_cache()

    def make_room(self) -> bool:
        """Before other work: close, unless the process could take as much memory again as it has."""
        if self._owner is None:
            return False
        (free, total), held = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        if is_short := min(free, torch.cuda.get_per_process_memory_fraction() * total - held) < held:
            self.close()
        return is_short
