"""How long a trial's parts take at a given speed: training, scoring held-out rows, and loading the model."""

import math

from trainables.estimates.footprint import generation_tokens
from trainables.estimates.speed import LAUNCH_SECONDS, QUANTIZED_SLOWDOWN, CardSpeed, Speed
from trainables.estimates.workload import Workload
from trainables.forward.passes import GENERATION_ROWS, answer_room
from trainables.settings import Device

_LOADED_BYTES_A_SECOND = 5e8  # assumed, from a local disk to the device
# On an H100: the passes that Python still launches or records, and how much sooner a short one replays.
_RECORDINGS, _REPLAYED_GAIN = 6, 5


def trial_flops(work: Workload) -> float:
    """Count training, the forward passes that checkpointing and KTO add, and the losses on the eval split."""
    settings = work.settings
    again = settings.gradient_checkpointing + work.loss.needs_kl
    trained = work.tokens * work.computed_share
    forward = evaluations(work) * work.scored_tokens * work.scored_share + trained * again
    return trained * work.flops_per_token() + forward * work.flops_per_token(backward=False)


def evaluations(work: Workload) -> int:
    every = work.settings.eval_every
    return 1 + (work.steps // every if every else 0)


class Durations:
    """Predicts seconds from a `Workload`, for one device."""

    def __init__(self, speed: Speed | CardSpeed, device: Device) -> None:
        self._speed, self._device = speed, device

    def training(self, work: Workload) -> float:
        """Predict a trial's steps, and its losses on the eval split."""
        updates = work.steps * work.model.trainable_parameters(work.settings)
        own_updates = updates / work.workers if work.is_sharded and work.base_learns else updates
        computing = self._computing(work, trial_flops(work), own_updates)
        passes = work.steps * work.passes_a_step(self._device)
        if work.is_replayed(self._device):
            replaying = self._launching(work, min(passes, _RECORDINGS) + passes / _REPLAYED_GAIN)
            return max(computing, replaying)
        return max(computing, self._launching(work, passes))  # with short rows a GPU waits for Python

    def reference(self, work: Workload, seeds: int) -> float:
        """Predict a preference loss's reference scores. Trials with one seed share them."""
        return self._forward(work, work.reference_tokens(seeds) * work.scored_share)

    def losses(self, work: Workload, split: str) -> float:
        return self._forward(work, self._tokens(work, split) * work.scored_share)

    def answers(self, work: Workload, split: str, max_new_tokens: int | None) -> float:
        """Predict generating an answer for each row of a split.

        Answers are taken to be as long as the references. A batch goes on until its longest has ended, and
        each step reads every weight, and the keys and values of the rows that have not.
        """
        if not (tokens := work.sizes.held_out_tokens.get(split, 0)):
            return 0.0
        model, rows, share = work.model, tokens / work.mean_length, work.sizes.answer_share
        room = max_new_tokens or answer_room(share * work.longest)
        steps, answer = min(room, share * work.longest), min(room, share * work.mean_length)
        prompt = (1 - share) * work.mean_length + work.prompt_tokens
        fitting = max(1, generation_tokens(work, self._device) // (prompt + room))
        batches = math.ceil(rows / work.workers / min(fitting, GENERATION_ROWS[self._device]))
        per_token = 2 * model.layers * model.key_value_heads * model.head_size
        cached = rows / work.workers * answer * (prompt + answer / 2) * per_token
        read = (batches * steps * model.parameters + cached) * work.settings.value_bytes
        # A forward pass launches a third of the kernels of a step.
        launched = (
            min(steps, _RECORDINGS + steps / _REPLAYED_GAIN) if work.can_record(self._device) else steps
        )
        waiting = max(self._speed.reading(read), self._launching(work, batches * launched) / 3)
        return self._forward(work, self._tokens(work, split)) + waiting

    @staticmethod
    def loading(work: Workload) -> float:
        return 2 * work.model.parameters / _LOADED_BYTES_A_SECOND if work.settings.model else 0.0

    @staticmethod
    def _tokens(work: Workload, split: str) -> float:
        held_out = work.sizes.held_out_tokens
        return work.scored_tokens * held_out.get(split, 0) / (held_out["eval"] or 1)

    def _forward(self, work: Workload, tokens: float) -> float:
        return self._computing(work, tokens * work.flops_per_token(backward=False), 0)

    def _computing(self, work: Workload, flops: float, updates: float) -> float:
        slowdown = 1.0 if work.settings.quantization == "none" else QUANTIZED_SLOWDOWN
        return self._speed.seconds(slowdown * flops / work.workers, updates, work.settings.precision)

    def _launching(self, work: Workload, passes: float) -> float:
        return passes * work.model.layers * LAUNCH_SECONDS if self._device == "cuda" else 0.0
