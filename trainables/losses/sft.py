"""Supervised fine-tuning on the chosen answers alone: the baseline that the other losses must beat."""

from typing import TYPE_CHECKING

from trainables.losses.loss import Answers, PreferenceLoss
from trainables.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Sft(PreferenceLoss):
    name = "sft"
    uses = frozenset()
    rate_ratio = 1.0
    reads_rejected = False
    needs_pairs = False
    imitates = "completion"

    def terms(self, chosen: Answers, rejected: Answers, kl: float, settings: Settings) -> "Tensor":
        return chosen.logps.new_zeros(len(chosen.logps))


SFT = Sft()
