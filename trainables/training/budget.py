"""What training costs in FLOPs, and how many steps a budget buys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainables.forward.micro_batches import MicroBatch
from trainables.models.experts import active_share, experts_of, stack_shapes
from trainables.models.layers import head_size, layer_configs, layer_shape, linear_layers
from trainables.settings import Settings
from trainables.tasks.criterion import Criterion
from trainables.training.schedules import steps_per_epoch


@dataclass(frozen=True)
class FlopCounter:
    """Estimates the FLOPs of training on a micro-batch, from the shapes of the model's layers.

    It counts only matrix products on real tokens, and not the work that gradient checkpointing repeats.

    A weight costs 2 FLOPs a token forward, 2 to pass the gradient back, and 2 more only if it learns.
    """

    per_token: int
    per_target: int
    per_token_pair: int

    @classmethod
    def of(cls, model: Any) -> "FlopCounter":
        def cost(layer: torch.nn.Module) -> int:
            learns = any(p.requires_grad for p in layer.parameters(recurse=False))
            return math.prod(layer_shape(layer) or (0,)) * (6 if learns else 4)

        # A token passes through a few experts, and through their part of an adapter.
        share, stacks = active_share(model), 0
        for experts in experts_of(model).values():
            learn = any(p.requires_grad for p in experts.parameters())
            stacks += sum(map(math.prod, stack_shapes(experts).values())) * (6 if learn else 4)
        routed = tuple(
            f"{name}.lora_" for name, part in model.named_modules() if hasattr(part, "parameter_name")
        )
        layers = sum(
            cost(layer) * (share if name.startswith(routed) else 1)
            for name, layer in linear_layers(model).items()
        )
        widths = (
            getattr(config, "num_attention_heads", 0) * head_size(config)
            for config in layer_configs(model.config)
        )
        return cls(
            per_token=round(layers + share * stacks),
            per_target=cost(model.get_output_embeddings()),
            per_token_pair=12 * sum(widths),
        )

    def count(self, micro_batch: MicroBatch) -> int:
        pairs = sum(length * (length + 1) // 2 for length in micro_batch.lengths)
        by_token = self.per_token * len(micro_batch.ids) + self.per_target * len(micro_batch.targets)
        return by_token + self.per_token_pair * pairs


def total_steps(settings: Settings, rows: Sequence[Any], flops: FlopCounter, criterion: Criterion) -> int:
    """Turn the settings' budget of steps, epochs, tokens or FLOPs into a number of steps.

    The default is one epoch. Tokens and FLOPs are rounded down to whole steps, but to at least one.
    """
    if settings.steps is not None:
        return settings.steps
    assert settings.epochs != "auto"
    per_epoch = steps_per_epoch(len(rows), settings.batch_size)
    budget = settings.tokens or settings.flops
    if budget is None:
        return math.ceil(round((settings.epochs or 1) * per_epoch, 6))
    sample = np.linspace(0, len(rows) - 1, min(len(rows), 1000)).astype(int)
    examples = [example for row in sample for example in criterion.examples(rows[row])]
    micro_batch = MicroBatch.of(examples, torch.device("cpu"))
    per_row = (len(micro_batch.ids) if settings.tokens else flops.count(micro_batch)) / len(sample)
    epochs, rest = divmod(round(budget / per_row, 6), len(rows))
    return max(1, int(epochs) * per_epoch + int(rest // settings.batch_size))
