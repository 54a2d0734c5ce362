"""Time, throughput and the training curve, read from the device only when a record is due."""

import math
import time
from dataclasses import dataclass, field

import torch

from trainables.hardware.devices import synchronize
from trainables.training.trial_files import CurvePoint


@dataclass
class Work:
    """These are the totals of training work, for one step or for a trial so far."""

    seconds: float = 0.0
    examples: int = 0
    tokens: int = 0
    flops: int = 0
    # On a shared device, these count only the steps during which the other trials waited.
    seconds_alone: float = 0.0
    tokens_alone: int = 0


@dataclass
class Meter:
    """A meter times the steps and collects their losses for the curve.

    Reading a value from a GPU stalls it, so the losses stay on the device until `read` is called.
    """

    device: torch.device
    work: Work = field(default_factory=Work)
    _since: float | None = None
    _steps: list[tuple[int, float, int]] = field(default_factory=list)
    _on_device: list[torch.Tensor] = field(default_factory=list)

    def start(self) -> None:
        """Start the clock, unless it is running. It runs until the next `read`."""
        if self._since is None:
            self._since = time.perf_counter()

    @property
    def unread_seconds(self) -> float:
        return 0.0 if self._since is None else time.perf_counter() - self._since

    def add(self, step: int, lr: float, loss: torch.Tensor, grad_norm: torch.Tensor, work: Work) -> None:
        self._steps.append((step, lr, work.tokens))
        self._on_device.append(torch.stack([loss, grad_norm]))
        self.work.examples += work.examples
        self.work.tokens += work.tokens
        self.work.flops += work.flops
        self.work.seconds_alone += work.seconds_alone
        self.work.tokens_alone += work.tokens_alone

    def read(self) -> list[CurvePoint]:
        """Stop the clock, and give a point for each step since the last reading."""
        if not self._steps:
            return []
        synchronize(self.device)
        seconds, now = self.unread_seconds, time.time()
        self.work.seconds += seconds
        rate = sum(tokens for _, _, tokens in self._steps) / seconds
        points = []
        for (step, lr, _), (loss, norm) in zip(
            self._steps, torch.stack(self._on_device).tolist(), strict=True
        ):
            values = {"loss": loss, "lr": lr, "grad_norm": norm, "tokens_per_second": rate}
            # An infinite norm is routine in fp16, where the scaler skips that step.
            finite = {name: value for name, value in values.items() if math.isfinite(value)}
            points.append(CurvePoint(step=step, time=now, metrics=finite))
        self._since, self._steps, self._on_device = None, [], []
        return points

    def metrics(self, compile_seconds: float) -> dict[str, float]:
        """Return the totals and the throughput. `train_seconds` includes compiling, and the rates do not."""
        work = self.work
        seconds, steady = work.seconds, work.seconds - compile_seconds
        if work.tokens_alone:  # as with the device to itself, whoever its neighbours were
            steady = work.seconds_alone / work.tokens_alone * work.tokens
            seconds = steady + compile_seconds
        totals = {"train_seconds": seconds, "train_tokens": work.tokens, "train_flops": work.flops}
        if not work.tokens or steady <= 0:
            return totals
        return totals | {
            "tokens_per_second": work.tokens / steady,
            "examples_per_second": work.examples / steady,
            "tflops": work.flops / steady / 1e12,
        }
