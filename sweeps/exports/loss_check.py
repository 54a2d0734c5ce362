"""Whether an export is its trial's model, and whether its type keeps what the trial learned.

The export is loaded as its users will load it, and its loss is computed in fp32. Usually that is the trial's
loss, and nothing more is needed. But a trial that computed in 16 bits had a loss of its own, and 16-bit
weights can lose a small update without moving the loss much. In those cases like is compared with like, on
fewer rows: the export with the trial's saved weights, both in fp32, and those weights with the trial, both in
the trial's arithmetic.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from sweeps.exports.saved_trial import SavedTrial
from trainables.data.examples import Example, TrialData
from trainables.models.files import has_weights
from trainables.settings import Precision

# Of 1 + the loss: for the rounding of the trial's own arithmetic, or of the export's weights if coarser.
TOLERANCES = {"fp32": 0.001, "fp16": 0.003, "bf16": 0.01}
INT8_TOLERANCE = 0.03  # int8 also rounds activations, in a way that depends on the other rows of a pass
CHECKED_TOKENS, COMPARED_TOKENS = 32_768, 4096
LEAST_KEPT = 0.95

Losses = list[NDArray[np.float64]]  # by example, of each supervised token


class Comparison(BaseModel):
    """The export beside the weights that the trial saved, on the first `rows` of the eval split."""

    rows: int
    loss: float
    saved_loss: float  # in fp32, as the export's is
    tolerance: float  # between those two
    trial_loss: float
    replayed_loss: float | None  # of the saved weights in the trial's arithmetic, if fp32 gave another
    kept: float | None  # the share of training's change to the tokens' losses that the export still shows


class LossCheck(BaseModel):
    """The loss of an export and of its trial, on the first `rows` of the eval split."""

    rows: int
    loss: float
    trial_loss: float
    tolerance: float
    comparison: Comparison | None = None

    @property
    def damage(self) -> str | None:
        """How the trial's saved weights fail to be the trial's. No export of them can be right."""
        one = self.comparison
        if not one or one.replayed_loss is None or abs(one.replayed_loss - one.trial_loss) <= self.tolerance:
            return None
        return (
            f"Computed as the trial did, its saved weights have a loss of {one.replayed_loss:.4f} on "
            f"{one.rows:,} eval rows, and the trial's was {one.trial_loss:.4f} (tolerance "
            f"{self.tolerance:.4f})."
        )

    @property
    def shortfall(self) -> str | None:
        """How the export fails to be the saved weights, as the end of a sentence.

        A wider type may mend it.
        """
        if not (one := self.comparison):
            return None
        if one.kept is not None and one.kept < LEAST_KEPT:
            return f"keeps only {max(one.kept, 0):.0%} of what training changed"
        if not abs(one.loss - one.saved_loss) <= one.tolerance:
            return (
                f"has a loss of {one.loss:.4f} on {one.rows:,} eval rows, where the trial's saved weights "
                f"have {one.saved_loss:.4f} (tolerance {one.tolerance:.4f})"
            )
        return None

    def describe(self) -> str:
        said = (
            f"Reloaded with stock libraries, its loss on {self.rows:,} eval rows is {self.loss:.4f}; "
            f"the trial's was {self.trial_loss:.4f}"
        )
        if not (one := self.comparison) or abs(self.loss - self.trial_loss) <= self.tolerance:
            return f"{said} (tolerance {self.tolerance:.4f})."
        return (
            f"{said}. The check computes in fp32, and the trial rounded more. In fp32 on {one.rows:,} rows, "
            f"the export has {one.loss:.4f} and the trial's own weights have {one.saved_loss:.4f}."
        )


@dataclass(frozen=True)
class FirstRows:
    """The eval split's first whole rows, up to about so many tokens, and the trial's loss on them."""

    count: int
    examples: list[Example]
    trial_loss: float

    @classmethod
    def of(cls, saved: SavedTrial, data: TrialData, most_tokens: int) -> "FirstRows":
        examples, tokens, rows, longest = [], 0, 0, saved.settings.max_length
        numbers = data.row_numbers("eval", longest).tolist()
        for number, example in zip(numbers, data.scoring("eval", longest), strict=True):
            if tokens >= most_tokens and number == rows:
                break
            examples.append(example)
            tokens, rows = tokens + len(example.ids), number + 1
        by_row = saved.eval_scores.answer_losses
        return cls(rows, examples, sum(by_row.totals[:rows]) / sum(by_row.weights[:rows]))

    def losses_of(self, model: Any) -> Losses:
        from trainables.models.reference_pass import token_losses

        return token_losses(model, self.examples)

    def mean(self, losses: Losses) -> float:
        from trainables.models.reference_pass import mean_loss

        return mean_loss(losses, self.examples)


def check_loss(
    saved: SavedTrial,
    load: Callable[[], Any],
    rounded_to: Precision = "fp32",
    *,
    prompted: TrialData | None = None,
) -> LossCheck:
    """`load` gives the export, ready to check. `prompted` stands for the data of a trial that prompts."""
    data = prompted or saved.data
    rows = FirstRows.of(saved, data, CHECKED_TOKENS)
    losses = rows.losses_of(load())
    of_export = INT8_TOLERANCE if saved.settings.quantization == "int8" else TOLERANCES[rounded_to]
    tolerance = max(of_export, TOLERANCES[saved.precision]) * (1 + rows.trial_loss)
    check = LossCheck(
        rows=rows.count, loss=rows.mean(losses), trial_loss=rows.trial_loss, tolerance=tolerance
    )
    if rounded_to == "fp32" and abs(check.loss - check.trial_loss) <= tolerance:
        return check
    few = FirstRows.of(saved, data, COMPARED_TOKENS)
    before, after = _before_and_after(saved, few, with_before=rounded_to != "fp32")
    is_as_scored = abs(few.mean(after) - few.trial_loss) <= tolerance
    check.comparison = Comparison(
        rows=few.count,
        loss=few.mean(losses),
        saved_loss=few.mean(after),
        tolerance=of_export * (1 + few.trial_loss),
        trial_loss=few.trial_loss,
        replayed_loss=None if is_as_scored else few.mean(_replayed(saved, few.examples)),
        kept=_kept(before, after, losses[: len(after)]) if before else None,
    )
    return check


def _saved_model(saved: SavedTrial, *, in_fp32: bool) -> Any:
    """Without its adapter, if it has one."""
    from trainables.hardware.memory import release_memory
    from trainables.models import reloading
    from trainables.models.reference_pass import checking_device

    release_memory(checking_device())  # of the model before
    if saved.method.is_adapter:
        return reloading.untrained_base(saved.weights, saved.base, in_fp32=in_fp32)
    return reloading.stock_model(saved.weights, saved.manifest.sweep.trust_remote_code, in_fp32=in_fp32)


def _before_and_after(
    saved: SavedTrial, rows: FirstRows, *, with_before: bool
) -> tuple[Losses | None, Losses]:
    """In fp32: the losses before training, if wanted and the base is at hand, and with the saved weights."""
    from trainables.models import reloading

    before, name = None, saved.settings.model or ""
    if with_before and not saved.method.is_adapter and name in saved.manifest.models.sources:
        base = saved.manifest.source(name, saved.folder)
        if has_weights(base.path):
            before = rows.losses_of(reloading.stock_model(base.path, base.trust_remote_code))
    model = _saved_model(saved, in_fp32=True)
    if with_before and saved.method.is_adapter:
        before = rows.losses_of(model)
    return before, rows.losses_of(reloading.with_trials_adapter(model, saved.weights))


def _kept(before: Losses, after: Losses, exported: Losses) -> float | None:
    """The slope of the export's change to each token's loss on training's. Mere noise leaves it near 1."""
    start = np.concatenate(before)
    learned, shown = np.concatenate(after) - start, np.concatenate(exported) - start
    return float(shown @ learned / (learned @ learned)) if learned.any() else None


def _replayed(saved: SavedTrial, examples: Sequence[Example]) -> Losses:
    """By the trial's own forward pass, in its precision."""
    import torch

    from trainables.forward.micro_batches import MicroBatch
    from trainables.forward.paths import forward_for
    from trainables.hardware.devices import DTYPES, autocast
    from trainables.models.reloading import with_trials_adapter

    model = with_trials_adapter(_saved_model(saved, in_fp32=False), saved.weights)
    forward = forward_for(model, DTYPES[saved.precision], fuses=saved.method.can_fuse)
    with torch.no_grad(), autocast(model.device, forward.dtype, caches=False), forward.active():
        scores = [forward.token_scores(MicroBatch.of([example], model.device)) for example in examples]
    return [one.losses.cpu().double().numpy() for one in scores]
