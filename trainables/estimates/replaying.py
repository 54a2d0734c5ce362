"""Whether a trial's passes are worth replaying as CUDA graphs. The trial and its plan both ask here."""

from trainables.estimates.speed import LAUNCH_SECONDS, CardSpeed
from trainables.forward.passes import pass_tokens
from trainables.hardware.cards import Card
from trainables.methods import METHODS
from trainables.settings import Settings

_FEWEST_STEPS = 8  # a recording costs about one plain pass, and a trial needs about six
_UNKNOWN_CARD = Card("", gigabytes=24, half_tflops=100, single_tflops=50, gigabytes_a_second=1000)


def replaying_pays(
    settings: Settings, steps: int, row_tokens: float, block_flops: float, card: Card | None
) -> bool:
    """It does where the card computes a block's pass sooner than Python launches it.

    `block_flops` are those of one token. No time is measured, so a resumed trial decides alike.
    """
    is_plain = settings.loss is None and settings.backend == "eager" and settings.precision != "fp32"
    # Where memory is short, the recordings would keep what the evaluation needs. A pass also holds its
    # gradients twice, which only an adapter can afford.
    has_room = METHODS[settings.method].is_adapter and not (
        settings.gradient_checkpointing or settings.micro_batch_tokens
    )
    if not (is_plain and has_room and (steps >= _FEWEST_STEPS or settings.finds_length)):
        return False
    tokens = row_tokens * min(settings.micro_batch_size or settings.batch_size, settings.batch_size)
    if not settings.micro_batch_size:
        tokens = min(tokens, pass_tokens("cuda", base_learns=False))
    seconds = CardSpeed(card or _UNKNOWN_CARD).seconds(tokens * block_flops, 0, settings.precision)
    return seconds < LAUNCH_SECONDS
