"""AdamW on weights and moments that are held in bf16, for full fine-tuning that does not fit in fp32.

bf16 keeps 8 bits of a number, so an update under 0.2% of its weight would be rounded away at every step.
Here the step is computed in fp32, and each result is rounded up or down at random, with the chances that
make it right on average (Zamirai et al. 2020, "Revisiting BFloat16 Training"). The moments are rounded in the
same way: with a beta of 0.999, the second one could otherwise never shrink.

A weight then costs 8 bytes in place of 16. Compensated sums would take 10, which is too much for 8B weights
on 80 GB. torchao has this optimizer, but each of its releases is tied to one of torch, and it compiles.
"""

import random
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from trainables.optimizers.optimizer import Group
from trainables.settings import Settings

# The weights that are held in fp32 at once. A GPU pays for each launch, and a CPU for leaving its cache.
_PIECE = {"cpu": 2**18, "mps": 2**22, "cuda": 2**23}
_DROPPED = 2**16  # bf16 is the upper half of an fp32
_QUIET_NAN = 0x7FC00000


class StochasticAdamW(torch.optim.Optimizer):
    """This AdamW rounds at random, by the seed and the step, so replicas and resumed trials round alike."""

    def __init__(self, groups: list[Group], settings: Settings) -> None:
        super().__init__(groups, {"lr": settings.lr, "betas": settings.betas})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for weight in weights:
            weight.data = weight.data.contiguous()
        self._seed, device = settings.seed, weights[0].device
        chance = torch.Generator().manual_seed(settings.seed)
        noise = torch.randint(_DROPPED, (_PIECE[device.type],), generator=chance, dtype=torch.int32)
        self._noise = noise.to(device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        grouped = ((group, weight) for group in self.param_groups for weight in group["params"])
        for number, (group, weight) in enumerate(grouped):
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
            chance = random.Random(f"{self._seed} {state['step']} {number}")
            tensors = (weight, state["exp_avg"], state["exp_avg_sq"], weight.grad.contiguous())
            for *held, gradient in zip(*(t.view(-1).split(len(self._noise)) for t in tensors), strict=True):
                self._update(held, gradient, group, state["step"], chance.randrange(_DROPPED))
            state["step"] += 1

    def _update(self, held: list[Tensor], gradient: Tensor, group: Any, steps: int, shift: int) -> None:
        """Update one piece of a weight in place. `held` lists that piece and its two moments."""
        weight, mean, square = wide = torch.stack(held).float()
        adamw(
            [weight],
            [gradient.float()],
            [mean],
            [square],
            [],
            [weight.new_full((), steps)],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
        if held[0].dtype == torch.bfloat16:  # some models keep their norms in fp32
            # With a new shift at each step, every weight's noise is uniform, and independent of its last.
            noise = (self._noise[: len(weight)] + shift).bitwise_and_(_DROPPED - 1)
            wide.view(torch.int32).clamp_(max=_QUIET_NAN).add_(noise).bitwise_and_(-_DROPPED)
        for narrow, rounded in zip(held, wide, strict=True):
            narrow.copy_(rounded)
