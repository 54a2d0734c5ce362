"""DPO (Rafailov and others, 2023): the chosen answer should gain more on the reference than the rejected."""

from typing import TYPE_CHECKING

from trainables.losses.loss import Answers, PreferenceLoss
from trainables.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Dpo(PreferenceLoss):
    name = "dpo"
    beta_range = (0.01, 0.5)
    rate_ratio = 0.1
    needs_reference = True

    def terms(self, chosen: Answers, rejected: Answers, kl: float, settings: Settings) -> "Tensor":
        from torch.nn.functional import logsigmoid

        return -logsigmoid(self.beta_of(settings) * (chosen.log_ratios - rejected.log_ratios))


DPO = Dpo()
