"""Rows that begin alike, as under one system prompt, need that beginning computed only once.

A token's state depends only on the tokens up to it. So a pass keeps one *node* for each distinct beginning of
a row. Dropout would give each copy noise of its own, so nothing is shared while it is on.
"""

from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.forward.micro_batches import MicroBatch, from_host

_WORTHWHILE = 0.02  # the share of the tokens that pays for gathering keys and values in every block


@dataclass(frozen=True)
class Sharing:
    """Nodes lie in the order of the tokens that first reach them, so those of one row are adjacent."""

    nodes: torch.Tensor  # for each token, its node
    firsts: torch.Tensor  # for each node, its first token
    nodes_on_host: NDArray[np.int64]
    new_by_row: list[int]  # how many of a row's last tokens are firsts
    known: int = 0  # the tokens that every row takes from a `KeptPrompt`. Their nodes are negative

    @classmethod
    def of(cls, rows: list[list[int]], device: torch.device, known: int = 0) -> "Sharing | None":
        """None where too little is shared."""
        if len(rows) == 1 and not known:
            return None
        children: dict[tuple[int, int], int] = {}
        nodes, new_by_row = list[int](), []
        for row in rows:
            before, node = len(children), -1
            nodes += range(-known, 0)
            for token in row[known:]:
                node = children.setdefault((node, token), len(children))
                nodes.append(node)
            new_by_row.append(len(children) - before)
        if not known and len(children) > (1 - _WORTHWHILE) * len(nodes):
            return None
        on_host = np.array(nodes)
        firsts = np.unique(on_host, return_index=True)[1][known:]
        return cls(from_host(on_host, device), from_host(firsts, device), on_host, new_by_row, known)


class KeptPrompt:
    """The keys and values of a few-shot prompt, from one pass to the next. The weights must not change."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._blocks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._is_whole = False

    def known(self, rows: list[list[int]], most: int) -> int:
        """How many of the kept tokens begin every row. With none kept, this pass's shared ones will be."""
        rows = [row[:most] for row in rows]
        if not self._is_whole:
            self._ids, self._blocks = list(commonprefix(rows)), {}  # noqa: RUF071
            return 0
        return len(commonprefix([self._ids, *rows]))  # noqa: RUF071

    def before(
        self, block: int, key: torch.Tensor, value: torch.Tensor, known: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A block's keys and values by node, behind the `known` ones."""
        if block not in self._blocks:
            self._blocks[block] = key[: len(self._ids)].clone(), value[: len(self._ids)].clone()
        keys, values = self._blocks[block]
        return torch.cat([keys[:known], key]), torch.cat([values[:known], value])

    def finish(self) -> None:
        """After a pass. One that ran out of memory has filled only some of the blocks."""
        self._is_whole = True


@dataclass(frozen=True)
class Predictions:
    """The distinct pairs of a node and the token that must follow it."""

    places: torch.Tensor
    targets: torch.Tensor
    read: torch.Tensor  # each of `places` once
    counts: torch.Tensor | None = None  # how many of the micro-batch's targets each stands for
    of_target: torch.Tensor | None = None

    @classmethod
    def of(cls, micro_batch: MicroBatch, sharing: Sharing | None) -> "Predictions":
        if sharing is None:
            return cls(micro_batch.predicting, micro_batch.targets, micro_batch.predicting)
        pairs = np.stack([sharing.nodes_on_host[micro_batch.on_host.predicting], micro_batch.on_host.targets])
        (places, targets), inverse, counts = np.unique(pairs, axis=1, return_inverse=True, return_counts=True)
        found = (places, targets, np.unique(places), counts, inverse.ravel())
        return cls(*(from_host(np.ascontiguousarray(array), sharing.nodes.device) for array in found))

    def by_target(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.of_target is None else values.index_select(0, self.of_target)
