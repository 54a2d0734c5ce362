"""ORPO (Hong and others, 2024): supervised fine-tuning, plus β times a loss on the answers' odds ratio."""

from typing import TYPE_CHECKING

from trainables.losses.loss import Answers, PreferenceLoss
from trainables.settings import LossOn, Settings

if TYPE_CHECKING:
    from torch import Tensor

_NEARLY_CERTAIN = -1e-7  # in fp32 a learnt answer's log-probability rounds to 0, whose odds are infinite


class Orpo(PreferenceLoss):
    name = "orpo"
    beta_range = (0.05, 1.0)
    rate_ratio = 0.4
    imitates: LossOn | None = "all"  # the prompt too, as in TRL

    def terms(self, chosen: Answers, rejected: Answers, kl: float, settings: Settings) -> "Tensor":
        from torch.nn.functional import logsigmoid

        return -self.beta_of(settings) * logsigmoid(_log_odds(chosen) - _log_odds(rejected))


class OrpoOnCompletion(Orpo):
    """ORPO as LLaMA-Factory has it: the supervised loss is each chosen answer's mean, without its prompt."""

    name = "orpo_completion"
    imitates = None  # it is part of each pair's term, so a long answer weighs no more than a short one
    is_variant = True

    def terms(self, chosen: Answers, rejected: Answers, kl: float, settings: Settings) -> "Tensor":
        return super().terms(chosen, rejected, kl, settings) - chosen.per_token


def _log_odds(answers: Answers) -> "Tensor":
    logps = answers.per_token.clamp(max=_NEARLY_CERTAIN)
    return logps - (-logps.expm1()).log()


ORPO, ORPO_ON_COMPLETION = Orpo(), OrpoOnCompletion()
