"""The experts of a mixture, whose matrices lie in 3-D stacks. Importing this loads no torch."""

from typing import Any

from trainables.models.layers import QUANTIZED_STACKS, Matrix, text_modules
from trainables.models.loading import has_first_layout

STACKS = ("gate_up_proj", "up_proj", "down_proj")


def experts_of(model: Any) -> dict[str, Any]:
    """By name, the modules that follow transformers' interface for experts."""
    if has_first_layout(model):
        return {}
    return {
        name: module
        for name, module in text_modules(model).items()
        if hasattr(module, "is_transposed") and hasattr(module, "has_gate") and len(stack_shapes(module)) == 2
    }


def stack_shapes(experts: Any) -> dict[str, Matrix]:
    """By the name of each stack, quantized or not. There is a copy for each expert."""
    quantized = getattr(experts, QUANTIZED_STACKS, {})
    shapes = {}
    for name in STACKS:
        if name in quantized:
            count, layer = experts.num_experts, quantized[name]
            shapes[name] = Matrix(layer.in_features, layer.out_features // count, count)
        elif (stack := getattr(experts, name, None)) is not None and getattr(stack, "ndim", 0) == 3:
            count, outputs, inputs = (stack.mT if experts.is_transposed else stack).shape
            shapes[name] = Matrix(inputs, outputs, count)
    return shapes


def expert_stacks(model: Any) -> dict[str, Matrix]:
    """By the names that they have in the stock model."""
    return {
        f"{name}.{stack}": matrix
        for name, experts in experts_of(model).items()
        for stack, matrix in stack_shapes(experts).items()
    }


def other_stacks(model: Any) -> list[str]:
    """Stacked experts that have an interface of their own, as Llama 4's do."""
    known = expert_stacks(model)
    return [
        name
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and "expert" in name and name not in known
    ]


def experts_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return next((count for name in names if isinstance(count := getattr(config, name, None), int)), 0)


def active_share(model: Any) -> float:
    """Of the experts, those that a token passes through."""
    count = max((matrix.copies for matrix in expert_stacks(model).values()), default=1)
    return min(1.0, (experts_per_token(model) or count) / count)
