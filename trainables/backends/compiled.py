"""torch.compile on each block's attention, MLP and norms. Blocks share graphs, so depth adds no compiling."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.compiler.config
from torch import nn
from torch._dynamo.callback import on_compile_end, on_compile_start
from torch.fx.experimental import _config as shape_config

from trainables.backends.backend import Backend, gradient_products, recomputing
from trainables.errors import InputError

# Where the two matrices are among each function's arguments.
_PRODUCTS = {torch.nn.functional.linear: slice(0, 2), torch.addmm: slice(1, 3)}


class Compiled(Backend):
    def __init__(self, model: nn.Module) -> None:
        super().__init__("compile")
        self._started = time.perf_counter()
        self._seconds = 0.0
        self._forwards = {
            part: torch.compile(part.forward, dynamic=True, backend=self._compile_graph)
            for block in _blocks(model)
            # A block's own forward holds its gradient checkpointing, which cannot span a break in the graph.
            for part in block.children()
            if not isinstance(part, nn.LayerNorm | nn.Dropout)  # one kernel already
        }
        self._stop_clock(None)
        # These also surround the backward graphs, which are compiled when they first run.
        on_compile_start(self._start_clock)
        on_compile_end(self._stop_clock)

    def _start_clock(self, _: object) -> None:
        self._started = time.perf_counter()

    def _stop_clock(self, _: object) -> None:
        self._seconds += time.perf_counter() - self._started

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """Inductor's code for the graph, which adds its products to the count whenever it runs."""
        operands = [
            [operand.meta["example_value"] for operand in node.args[_PRODUCTS[node.target]]]
            for node in graph.graph.nodes
            if node.target in _PRODUCTS
        ]
        forward = len(operands)
        backward = sum(gradient_products(*pair) for pair in operands)
        compiled = torch._inductor.compile(graph, inputs, {"compile_threads": torch.get_num_threads()})

        def run(*arguments: Any) -> Any:
            self.products += forward if recomputing() else forward + backward
            return compiled(*arguments)

        return run

    @contextmanager
    def active(self) -> Iterator[None]:
        for part, forward in self._forwards.items():
            part.forward = forward
        try:
            with (
                # Past its limit dynamo would go on in eager mode. Each shape of layer may need its own graph.
                torch.compiler.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True),  # type: ignore[attr-defined]
                # A first row that happens to be as long as a layer is wide must not tie the two together.
                shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            ):
                yield
        finally:
            for part in self._forwards:
                del part.forward

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"compile_seconds": self._seconds}

    def detach(self) -> None:
        self._forwards = {}
        torch.compiler.reset()  # drops the graphs, which hold the model, and the two callbacks


def _blocks(model: nn.Module) -> nn.ModuleList:
    """The list of layers that holds most of the model."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise InputError(f"backend compile finds no list of blocks in {type(model).__name__}. Use eager.")
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))
