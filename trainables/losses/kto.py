"""KTO (Ethayarajh and others, 2024): each answer on its own should gain or lose on the reference.

The gain is measured from `kl`, the model's mean gain on answers to other prompts, which has no gradient.
"""

from typing import TYPE_CHECKING

from trainables.losses.loss import Answers, PreferenceLoss
from trainables.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Kto(PreferenceLoss):
    name = "kto"
    uses = frozenset({"beta", "desirable_weight", "undesirable_weight"})
    beta_range = (0.01, 0.5)
    rate_ratio = 0.1
    needs_pairs = False
    needs_reference = True
    needs_kl = True

    def terms(self, chosen: Answers, rejected: Answers, kl: float, settings: Settings) -> "Tensor":
        import torch

        beta = self.beta_of(settings)
        desirable = settings.desirable_weight * torch.sigmoid(beta * (kl - chosen.log_ratios))
        undesirable = settings.undesirable_weight * torch.sigmoid(beta * (rejected.log_ratios - kl))
        return torch.cat([desirable, undesirable])


KTO = Kto()
