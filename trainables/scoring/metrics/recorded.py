"""The metrics that trials record whatever the sweep file lists.

They are the losses on held-out rows, the costs of training and serving, and diagnostics that rank nothing.
"""

import math

from trainables.scoring.metrics.metric import Cost, Loss, Metric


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


RETAIN_LOSS = Metric("retain_loss")


PEAK_MEMORY = Cost("peak_memory_mb", label="training memory", unit="MiB", is_objective=True)
TRAIN_SECONDS = Cost("train_seconds", label="training time", unit="s", is_objective=True)
TRAINABLE_PARAMETERS = Cost("trainable_parameters", is_objective=True, is_counted=True)
WEIGHTS = Cost("weights_mb", label="weights in training", unit="MiB", is_objective=True, is_counted=True)
TOKENS_PER_SECOND = Cost("tokens_per_second", "max", is_objective=True)
EXAMPLES_PER_SECOND = Cost("examples_per_second", "max", label="examples/s", is_objective=True)

# What it would take to serve. Only trials that the verdict may rest on are timed.
SERVING_SIZE = Cost("serving_mb", label="weights to serve", unit="MiB", is_counted=True)
TOKENS_PER_ROW = Cost("eval_tokens_per_row", label="prompt+answer tokens", is_counted=True)
ANSWERS_PER_SECOND = Cost("answers_per_second", "max", label="answers/s")
OF_SERVING = (SERVING_SIZE, TOKENS_PER_ROW, ANSWERS_PER_SECOND)

PEAK_RESERVED = Cost("peak_reserved_mb", unit="MiB")
PREDICTED_MEMORY = Cost("predicted_memory_mb", unit="MiB")
COMPILE_SECONDS = Cost("compile_seconds", unit="s")
REFERENCE_SECONDS = Cost("reference_seconds", unit="s")
BITS_PER_WEIGHT = Cost("bits_per_weight")
TRAIN_TOKENS = Cost("train_tokens")
TRAIN_FLOPS = Cost("train_flops")
TFLOPS = Cost("tflops", "max", label="TFLOPS")


LOSS = Metric("loss", label="training loss", reserved=True)
LR = Metric("lr", label="learning rate", reserved=True)
GRAD_NORM = Metric("grad_norm", reserved=True)
BASE_UNCHANGED = Metric("base_unchanged", "max", (0, 1), reserved=True)
BEST_STEP = Metric("best_step")
QUANTIZATION_ERROR = Metric("quantization_error")
BACKEND_PRODUCTS = Metric("backend_products")
ROUTER_LOSS = Metric("router_loss")
NO_LABEL = Metric("eval_no_label", reserved=True)  # a count of answers
CUT_ANSWERS = Metric(
    "eval_cut_answers", reserved=True
)  # a count, of those that reached their limit of tokens
