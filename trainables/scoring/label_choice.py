"""The probability of each label after a prompt: that of its tokens and then an end, over the labels' sum.

The end is what tells a label from a longer one that begins with it. A prompt is read once, and the labels
follow it in copies of its cache. The tokens that a label shares with one that was read bound its probability
from above, so the likeliest are read first, and those that cannot matter never are. Finding the likeliest
label takes a few of them, where the whole distribution of an unsure model takes nearly all.
"""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainables.errors import InputError
from trainables.forward.fused_lora import with_fixed_norms
from trainables.forward.passes import CHUNK_LOGITS
from trainables.scoring.decoding import Decoding, Reader, TokenBudget, context_of, reads_padding
from trainables.scoring.labels import Labels

NEGLIGIBLE = 1e-3  # the most that the labels which are not read may hold together. They are given 0
FEW_LABELS = 10  # up to here all are read
# Short of the whole distribution, a confidence that may be above SURE is at most SLACK too low.
SURE, SLACK = 0.5, 0.01

Floats = NDArray[np.float64]


@torch.no_grad()
def label_probabilities(
    model: Any,
    prompts: Sequence[list[int]],
    labels: Labels,
    batch_size: int,
    *,
    reader: Reader | None = None,
    budget: TokenBudget | None = None,
    is_whole: bool = True,
) -> list[dict[str, float]]:
    """For each prompt, every label, likeliest first. `reader` reads the prompts faster.

    Without `is_whole` the first label is the same, but only the labels that were read are listed, and their
    probabilities are lower bounds.
    """
    tree, budget, found = _Tree(labels), budget or TokenBudget(), dict[int, Floats]()
    waiting = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    longest = max(map(len, labels.ids))
    if waiting and len(prompts[waiting[0]]) + longest > context_of(model):
        raise InputError(
            f"A prompt of {len(prompts[waiting[0]]):,} tokens and a label of {longest} do not fit in the "
            f"model's context of {context_of(model):,}."
        )
    if reads_padding(model):
        batch_size = 1
    with with_fixed_norms(model):
        while waiting:
            # Half of the budget is for the prompts, and half for their copies.
            width = 2 * (len(prompts[waiting[0]]) + longest)
            copies = max(1, budget.tokens // width)
            batch = waiting[: min(batch_size, copies)]
            try:
                decoding = Decoding(model, [prompts[row] + tree.opening for row in batch], reader)
                found.update(zip(batch, _probabilities(decoding, tree, copies, is_whole), strict=True))
            except (RuntimeError, MemoryError) as error:
                budget.halve_after(error, copies, width)
                continue
            del waiting[: len(batch)]
    return [
        {
            labels.names[label]: float(found[row][label])
            for label in np.argsort(-found[row], kind="stable")
            if is_whole or found[row][label]
        }
        for row in range(len(prompts))
    ]


class _Tree:
    """The labels' tokens after the `opening` that they all share."""

    def __init__(self, labels: Labels) -> None:
        self.opening = list(commonprefix(labels.ids))  # noqa: RUF071
        self.ids = [ids[len(self.opening) :] for ids in labels.ids]
        self.lengths, self._ends = np.array(list(map(len, self.ids))), labels.ends
        self._tokens = sorted({token for ids in self.ids for token in ids})
        # Each label's steps, as columns of `narrowed`: its tokens, and from there on the end.
        self.steps = np.full((len(self.ids), self.lengths.max() + 1), len(self._tokens))
        for label, ids in enumerate(self.ids):
            self.steps[label, : len(ids)] = np.searchsorted(self._tokens, ids)
        # Labels that agree up to a step have the same node there.
        nodes: dict[tuple[int, ...], int] = {}
        self.nodes = np.array(
            [
                [nodes.setdefault(tuple(steps[: n + 1]), len(nodes)) for n in range(len(steps))]
                for steps in self.steps.tolist()
            ]
        )

    def narrowed(self, logits: torch.Tensor) -> Floats:
        """The log-probabilities of the tokens that labels have, and last that of any end."""
        logits = logits.float()
        wanted = torch.cat([logits[..., self._tokens], logits[..., self._ends].logsumexp(-1, True)], dim=-1)
        return (wanted - logits.logsumexp(-1, True)).cpu().double().numpy()

    def shared(self, label: int) -> NDArray[np.intp]:
        """How many of this label's tokens each label begins with."""
        length = self.lengths[label]
        return np.asarray((self.steps[:, :length] == self.steps[label, :length]).cumprod(axis=1).sum(axis=1))


class _Search:
    """One prompt's labels. A label's bound is the log-probability of those of its steps that are known."""

    def __init__(self, tree: _Tree, first: Floats, is_whole: bool) -> None:
        self._tree, self._first, self._is_whole = tree, first, is_whole
        self._bounds, self._known = first[tree.steps[:, 0]], np.ones_like(tree.lengths)
        self._read = 0

    def wanted(self) -> list[int]:
        """The labels to read next, in rounds that double; none once the rest cannot matter."""
        if len(self._bounds) <= FEW_LABELS:
            return list(np.flatnonzero(~self._is_read))
        branches, shares = self._branches(), self._shares()
        read = shares[self._is_read]
        best, spare = read.max(initial=0), NEGLIGIBLE * read.sum()
        if not self._is_whole and best:
            highest = best / read.sum()  # the confidence, should the unread labels hold nothing
            spare = best / (highest - SLACK) - read.sum() if highest > SURE else 1
        matters = (shares[branches].cumsum() > spare) | (shares[branches] > best)
        return list(branches[matters][::-1][: max(1, self._read)])

    @property
    def _is_read(self) -> NDArray[np.bool_]:
        return self._known > self._tree.lengths

    def _branches(self) -> NDArray[np.intp]:
        """One label of each unread branch, least likely first. Its bound is that of the whole branch."""
        unread = np.flatnonzero(~self._is_read)
        _, firsts = np.unique(self._tree.nodes[unread, self._known[unread] - 1], return_index=True)
        return unread[firsts][np.argsort(self._bounds[unread[firsts]], kind="stable")]

    def _shares(self) -> Floats:
        """Each label's bound, over the most that all labels can hold together."""
        counted = np.r_[self._bounds[self._is_read], self._bounds[self._branches()]]
        return np.asarray(np.exp(self._bounds - np.logaddexp.reduce(counted)))

    def note(self, label: int, after: Floats) -> None:
        """`after[n]` is what the model expects after the label's token n."""
        tree, self._read = self._tree, self._read + 1
        table, known = np.vstack([self._first, after[: tree.lengths[label]]]), tree.shared(label) + 1
        sums = table[np.arange(len(table)), tree.steps[:, : len(table)]].cumsum(axis=1)
        self._bounds = np.where(known > self._known, sums[np.arange(len(sums)), known - 1], self._bounds)
        self._known = np.maximum(known, self._known)

    def probabilities(self) -> Floats:
        shares = np.where(self._is_read, self._shares(), 0)
        return shares / shares.sum() if self._is_whole else shares


def _probabilities(prompts: Decoding, tree: _Tree, copies: int, is_whole: bool) -> list[Floats]:
    logits = prompts.next_logits()
    searches, device = [_Search(tree, first, is_whole) for first in tree.narrowed(logits)], logits.device
    tokens_a_pass = CHUNK_LOGITS[device.type] // logits.shape[-1]
    while pairs := [(row, label) for row, search in enumerate(searches) for label in search.wanted()]:
        pairs.sort(key=lambda pair: -tree.lengths[pair[1]])
        while pairs:
            length = int(tree.lengths[pairs[0][1]])
            count = max(1, min(copies, tokens_a_pass // length))
            now, pairs = pairs[:count], pairs[count:]
            # What follows a label changes nothing before it, so any token will do as padding.
            ids = torch.tensor([(tree.ids[label] * length)[:length] for _, label in now], device=device)
            found = tree.narrowed(prompts.copy([row for row, _ in now]).logits_after_each(ids))
            for (row, label), after in zip(now, found, strict=True):
                searches[row].note(label, after)
    return [search.probabilities() for search in searches]
