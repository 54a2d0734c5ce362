"""SimPO (Meng and others, 2024): the chosen answer's mean log-probability should lead by a margin."""

from typing import TYPE_CHECKING

from trainables.losses.loss import Answers, PreferenceLoss
from trainables.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor


class Simpo(PreferenceLoss):
    name = "simpo"
    uses = frozenset({"beta", "simpo_gamma"})
    beta = 2.5
    beta_range = (1.0, 10.0)
    rate_ratio = 0.1

    def terms(self, chosen: Answers, rejected: Answers, kl: float, settings: Settings) -> "Tensor":
        from torch.nn.functional import logsigmoid

        lead = chosen.per_token - rejected.per_token
        return -logsigmoid(self.beta_of(settings) * lead - settings.simpo_gamma)


SIMPO = Simpo()
