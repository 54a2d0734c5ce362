"""Rows that begin alike, as under one system prompt, need that beginning computed only once.

A token's state depends only on the tokens up to it. So a pass keeps one *node* for each distinct beginning of
a row. Dropout would give each copy noise of its own, so nothing is shared while it is on.
"""

from dataclasses import dataclass

import numpy as np
import torch

from trainables.forward.micro_batches import MicroBatch

_WORTHWHILE = 0.02  # the share of the tokens that pays for gathering keys and values in every block


@dataclass(frozen=True)
class Sharing:
    """Nodes lie in the order of the tokens that first reach them, so those of one row are adjacent."""

    nodes: torch.Tensor  # for each token, its node
    firsts: torch.Tensor  # for each node, its first token
    new_by_row: list[int]  # how many of a row's last tokens are firsts

    @classmethod
    def of(cls, ids: torch.Tensor, lengths: list[int]) -> "Sharing | None":
        """None where too little is shared. On a GPU, reading the ids stalls the queue."""
        if len(lengths) == 1:
            return None
        children: dict[tuple[int, int], int] = {}
        nodes, new_by_row = [], []
        for row in ids.cpu().split(lengths):
            before, node = len(children), -1
            for token in row.tolist():
                node = children.setdefault((node, token), len(children))
                nodes.append(node)
            new_by_row.append(len(children) - before)
        if len(children) > (1 - _WORTHWHILE) * len(nodes):
            return None
        firsts = np.unique(nodes, return_index=True)[1]
        return cls(torch.tensor(nodes).to(ids.device), torch.from_numpy(firsts).to(ids.device), new_by_row)


@dataclass(frozen=True)
class Predictions:
    """The distinct pairs of a node and the token that must follow it."""

    places: torch.Tensor
    targets: torch.Tensor
    counts: torch.Tensor | None = None  # how many of the micro-batch's targets each stands for
    of_target: torch.Tensor | None = None

    @classmethod
    def of(cls, micro_batch: MicroBatch, sharing: Sharing | None) -> "Predictions":
        if sharing is None:
            return cls(micro_batch.predicting, micro_batch.targets)
        pairs = torch.stack([sharing.nodes[micro_batch.predicting], micro_batch.targets]).cpu().numpy()
        distinct, inverse, counts = np.unique(pairs, axis=1, return_inverse=True, return_counts=True)
        found = (distinct[0], distinct[1], counts, inverse.ravel())
        return cls(*(torch.tensor(array).to(sharing.nodes.device) for array in found))

    def by_target(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.of_target is None else values[self.of_target]
