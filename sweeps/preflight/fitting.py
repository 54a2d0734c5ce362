"""`resources.max_memory`: the settings with which a trial fits, or why it cannot."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from search_spaces.space import Point
from sweeps.verdict.wording import memory
from trainables.settings import Device

MARGIN = 1.1  # for the prediction's error and, on a GPU, for memory that is reserved but not allocated
CUDA_CONTEXT_MB = 500  # the driver's own, which torch does not count


def room_for(predicted_mb: float, device: Device) -> float:
    return MARGIN * predicted_mb + CUDA_CONTEXT_MB * (device == "cuda")


@dataclass(frozen=True)
class Limit:
    megabytes: float
    device: Device
    predict: Callable[[Point], float]

    def fitted(self, point: Point, given: Container[str]) -> Point:
        """The fastest way to run `point` that fits, or else the smallest. What was `given` stays."""
        needs = []
        for way in _ways(point, given):
            needs.append((room_for(self.predict(way), self.device), way))
            if needs[-1][0] <= self.megabytes:
                return way
        return min(needs, key=lambda need: need[0])[1]

    def refusal(self, point: Point) -> str | None:
        if (needed := room_for(self.predict(point), self.device)) <= self.megabytes:
            return None
        quantized = "" if point["quantization"] == "none" else f" on {point['quantization']}"
        return (
            f"method {point['method']}{quantized} needs {memory(needed)}, margin included, "
            f"and resources.max_memory is {memory(self.megabytes)}"
        )


def _ways(point: Point, given: Container[str]) -> Iterator[Point]:
    """Smaller passes come before checkpointing, which repeats the forward pass."""
    splits: list[Point] = [{}]
    rows = point["batch_size"]
    while "micro_batch_size" not in given and rows > 1:
        rows = (rows + 1) // 2
        splits.append({"micro_batch_size": rows})
    yield from (point | split for split in splits)
    if "gradient_checkpointing" not in given:
        yield from (point | split | {"gradient_checkpointing": True} for split in splits)
