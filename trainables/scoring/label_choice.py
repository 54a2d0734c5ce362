"""The probability of each label after a prompt: that of its tokens and then an end, over the labels' sum.

The end is what tells a label from a longer one that begins with it. A prompt is read once, and the labels
follow it as a tree in one pass or, if the model cannot read trees, each in a copy of its cache. The tokens
that a label shares with one that was read bound its probability from above, so the likeliest are read first,
and those that cannot matter never are. Finding the likeliest label takes a few of them, where the whole
distribution of an unsure model takes nearly all.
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
from trainables.scoring.labels import SURE, Labels

NEGLIGIBLE = 1e-3  # the most that the labels which are not read may hold together. They are given 0
FEW_LABELS = 10  # up to here all are read
_SLACK = 0.04  # of a confidence's distance from 1, so that it is never off by over 0.01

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

    Without `is_whole` the first label is the same, but only the labels that were read are listed. A
    confidence above `SURE` is then at most 0.01 too high, and a lower one is a lower bound.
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
            spare = max(spare, _SLACK * (1 - highest) * read.sum()) if highest > SURE else 1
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
        return shares / shares.sum() if self._is_whole or shares.max() > SURE * shares.sum() else shares


class _Bundle:
    """Labels that follow one copy of a prompt, with each token that they share only once."""

    def __init__(self, row: int) -> None:
        self.row, self.ids = row, list[int]()
        self.places: dict[int, list[int]] = {}  # by label: where its tokens are in `ids`
        self._by_node: dict[int, int] = {}

    def add(self, label: int, tree: _Tree) -> None:
        for node, token in zip(tree.nodes[label].tolist(), tree.ids[label], strict=False):
            if node not in self._by_node:
                self._by_node[node] = len(self.ids)
                self.ids.append(token)
            self.places.setdefault(label, []).append(self._by_node[node])

    def sees(self, length: int) -> NDArray[np.bool_]:
        """Mark for each token itself and those before it in its labels. Padding sees only itself."""
        marks = np.eye(length, dtype=bool)
        for places in self.places.values():
            marks[np.ix_(places, places)] = np.tri(len(places), dtype=bool)
        return marks


def _bundles(row: int, labels: list[int], tree: _Tree, most_tokens: int) -> list[_Bundle]:
    """Each bundle has at least one label, and more while they fit in `most_tokens`."""
    bundles: list[_Bundle] = []
    for label in sorted(labels, key=tree.ids.__getitem__):
        if not bundles or len(bundles[-1].ids) + tree.lengths[label] > most_tokens:
            bundles.append(_Bundle(row))
        bundles[-1].add(label, tree)
    return bundles


def _logits_after(prompts: Decoding, bundles: list[_Bundle], device: torch.device) -> torch.Tensor:
    length, rows = len(bundles[0].ids), prompts.copy([bundle.row for bundle in bundles])
    # What follows a label changes nothing before it, so any token will do as padding.
    ids = torch.tensor([(bundle.ids * length)[:length] for bundle in bundles], device=device)
    if all(len(bundle.places) == 1 for bundle in bundles):
        return rows.logits_after_each(ids)
    sees = np.stack([bundle.sees(length) for bundle in bundles])
    return rows.logits_of_trees(ids, torch.from_numpy(sees).to(device))


def _probabilities(prompts: Decoding, tree: _Tree, copies: int, is_whole: bool) -> list[Floats]:
    logits = prompts.next_logits()
    searches, device = [_Search(tree, first, is_whole) for first in tree.narrowed(logits)], logits.device
    tokens_a_pass = CHUNK_LOGITS[device.type] // logits.shape[-1]
    most = tokens_a_pass if prompts.reads_trees else 0
    while due := [one for row, own in enumerate(searches) for one in _bundles(row, own.wanted(), tree, most)]:
        due.sort(key=lambda bundle: -len(bundle.ids))
        while due:
            count = max(1, min(copies, tokens_a_pass // len(due[0].ids)))
            now, due = due[:count], due[count:]
            for bundle, after in zip(now, tree.narrowed(_logits_after(prompts, now, device)), strict=True):
                for label, places in bundle.places.items():
                    searches[bundle.row].note(label, after[places])
    return [search.probabilities() for search in searches]
