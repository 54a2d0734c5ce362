"""The loss on held-out text, in three units."""

import math

from trainables.scoring.metrics.metric import Loss


class Perplexity(Loss):
    @property
    def rows_of(self) -> str:
        return EVAL_LOSS.name

    def value(self, mean: float) -> float:
        return math.exp(min(mean, 700))  # beyond that a float overflows

    def slope(self, value: float) -> float:
        return value


class BitsPerByte(Loss):
    def row(self, nats: float, tokens: int, text_bytes: int) -> tuple[float, float]:
        return nats / math.log(2), text_bytes

    @property
    def compares_tokenizers(self) -> bool:
        return True


EVAL_LOSS = Loss("eval_loss", reserved=True)
BITS_PER_BYTE = BitsPerByte("bits_per_byte", reserved=True)
PERPLEXITY = Perplexity("perplexity", bounds=(1, math.inf), reserved=True)
