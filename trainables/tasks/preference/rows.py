"""Shape the stored preference rows into what a trial's loss needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainables.data.examples import Example
from trainables.data.finetune.store import Lazy
from trainables.data.preference.store import Preference, PreferenceData
from trainables.errors import InputError
from trainables.losses import PREFERENCE_LOSSES, loss_of
from trainables.settings import Settings


@dataclass(frozen=True)
class WithMismatched(Preference):
    mismatched: list[Example]  # its prompt, with each answer of another row


def training_rows(data: PreferenceData, settings: Settings) -> Sequence[Preference]:
    """Return the train rows for the trial's loss, or raise `InputError` if the data does not suit it."""
    loss = loss_of(settings)
    for split in data.splits:
        if loss.needs_pairs and not data.is_paired(split):
            others = " or ".join(name for name, other in PREFERENCE_LOSSES.items() if not other.needs_pairs)
            raise InputError(
                f"loss {loss.name} needs a chosen and a rejected answer in each row, and the {split} split "
                f"has single answers with a label. Set loss to {others}."
            )
    rows = data.preferences("train", settings.max_length, settings.train_rows)
    if not loss.reads_rejected:
        kept = range(len(rows)) if data.is_paired("train") else [n for n, r in enumerate(rows) if r.chosen]
        if not kept:
            raise InputError(
                f"loss {loss.name} learns from the answers that are labelled true, and none is among the "
                f"{len(rows):,} train rows. Raise train_rows or max_length."
            )
        return Lazy(np.array(kept), lambda place: replace(rows[place], rejected=None))
    return with_mismatched(rows, settings.max_length) if loss.needs_kl else rows


def with_mismatched(rows: Sequence[Preference], max_length: int) -> Sequence[WithMismatched]:
    """Add to each row its prompt with another row's answers, for KTO's KL estimate.

    The other row is the one before it in a shuffled ring, because neighbours in the data often share a
    prompt. The ring is the same for every seed and batch size, so one reference serves all trials.
    """
    ring = np.random.RandomState(0).permutation(len(rows))
    before = np.empty_like(ring)
    before[ring] = np.roll(ring, 1)

    def row(place: int) -> WithMismatched:
        own, other = rows[place], rows[int(before[place])]
        prompt, start = own.answers[0].ids[: own.prompt_length], other.prompt_length
        most = max(max_length, len(prompt) + 1)
        mismatched = [
            Example(
                np.append(prompt, answer.ids[start:])[:most],
                np.append(np.zeros(len(prompt), bool), answer.supervised[start:])[:most],
            )
            for answer in other.answers
        ]
        return WithMismatched(own.chosen, own.rejected, own.number, mismatched)

    return Lazy(np.arange(len(rows)), row)


def with_loss_on_all(example: Example) -> Example:
    """Return the example with loss on its prompt too, up to its last supervised token."""
    places = np.arange(len(example.ids))
    return Example(example.ids, (places > 0) & (places <= places[example.supervised][-1]))
