"""What a trial records about its own training. None of these ranks trials."""

from trainables.scoring.metrics.metric import Metric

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
