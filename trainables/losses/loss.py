"""What the search, the estimates and the preference task ask about a loss."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from trainables.settings import LossOn, Settings

if TYPE_CHECKING:
    from torch import Tensor


class Answers(NamedTuple):
    """The chosen answers of some rows, or the rejected ones. Each tensor has an entry for each answer."""

    logps: "Tensor"  # summed over the answer's tokens
    tokens: "Tensor"
    reference: "Tensor"  # `logps` before training. Only for a loss that `needs_reference`

    @property
    def per_token(self) -> "Tensor":
        return self.logps / self.tokens

    @property
    def log_ratios(self) -> "Tensor":
        return self.logps - self.reference


class PreferenceLoss(ABC):
    """Subclass it in a file of this folder, and make one instance there; `dpo.py` is short.

    A step's loss is the mean of `terms` over all its rows, plus the next-token loss that it `imitates`.
    `benchmarks/README.md` says where the priors come from.
    """

    name: str
    uses: frozenset[str] = frozenset({"beta"})  # of the settings that not every loss has
    beta = 0.1  # tried first
    beta_range: tuple[float, float]  # searched
    rate_ratio: float  # its best rate over that of supervised fine-tuning
    reads_rejected = True
    needs_pairs = True
    needs_reference = False
    needs_kl = False
    is_variant = False  # of another loss, so a sweep that is drafted for a data file has no arm for it
    imitates: LossOn | None = None  # the chosen rows' tokens that also carry the next-token loss

    @abstractmethod
    def terms(self, chosen: Answers, rejected: Answers, kl: float, settings: Settings) -> "Tensor":
        """One for each pair or, without `needs_pairs`, for each chosen answer and then each rejected one."""

    def beta_of(self, settings: Settings) -> float:
        return settings.beta or self.beta
