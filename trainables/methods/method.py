"""The search, the estimates, the loop and the exports all use a method through the `Method` interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainables.methods.priors import LORA_LAW, Prior, Scale
from trainables.models.families.family import Family
from trainables.models.layers import Matrix
from trainables.models.source import ModelSource
from trainables.settings import OF_TRAINING, OPTION, Precision, Settings


class Method(ABC):
    """A method gives peft's config for a way to train, its default search, and its cost in memory.

    Other code asks these attributes and never compares the name, so a new method changes nothing else. To add
    one, subclass this in a file of this folder and make one instance there; `lora_variants.py` has short
    examples. `tests/trainables/test_contract.py` then trains, resumes and reloads it, and checks its
    estimates.
    """

    name: str
    prior: Prior  # for a user's trainer, and in sweeps from before presets were stored
    rate_ratio = 1.0  # its best rate over LoRA's
    uses: frozenset[str] = frozenset()  # the method-specific settings that it reads
    trains = True  # else a trial takes no step, and saves a prompt in place of weights
    is_adapter = True  # the base stays frozen, in the compute type
    trains_matrices = True
    reuses_base = True  # peft can take the adapter off again, and leave the base as it was loaded
    can_shard_base = True  # its adapter starts without reading the weights, which no FSDP worker has whole
    can_fuse = False  # the packed path can compute its adapter together with the frozen matrix
    casts_inputs = True  # peft's cast of an adapter's input matters, and is not undone by autocast
    # The settings that decide how the model rounds before its first step, if not exactly as its base does.
    starts_by: tuple[str, ...] | None = ()  # None if unknown
    quantizations: tuple[str, ...] | None = None  # those that it works with, or None for all
    why_not_quantized = ""

    @abstractmethod
    def peft_config(self, settings: Settings, model: Any, import_from: Path) -> Any:
        """Return the adapter's peft config, or None if there is no adapter.

        `import_from` is the folder of the user's code.
        """

    @abstractmethod
    def parameters(self, name: str, matrix: Matrix, settings: Settings, family: Family) -> int:
        """Count the trainable parameters for one target layer."""

    @abstractmethod
    def kept_per_token(self, trained: Mapping[str, Matrix], settings: Settings, *, fused: bool) -> float:
        """Estimate the bytes per token that all target layers together keep for the backward pass."""

    def is_random(self, settings: Settings) -> bool:
        """Say whether another seed may change the score. If not, a finalist gets one confirm trial."""
        return True

    def ignores(self, setting: str) -> bool:
        """Say whether `setting` is one of training, and this method does not train."""
        return not self.trains and (setting in OF_TRAINING or setting.startswith(OPTION))

    def best_rate(self, scale: Scale) -> float:
        """Predict the best learning rate for a trial of this scale."""
        return self.rate_ratio * LORA_LAW.at(scale.active_parameters, scale.batch_rows, scale.steps)

    def trains_experts(self, settings: Settings) -> bool:
        """Say whether the stacked weights of a mixture's experts learn too, where `targets` names them."""
        return not self.is_adapter

    def scratch_per_weight(self, *, fused: bool) -> float:
        """Estimate the temporary bytes per weight that a target layer holds while it computes."""
        return 0

    def lr_ratio(self, parameter: str, settings: Settings) -> float:
        """Return the factor by which the named parameter's learning rate differs from `lr`."""
        return 1.0

    def save_merged(
        self, adapter: Path, base: ModelSource, folder: Path, saved_as: Precision = "fp32"
    ) -> None:
        """Merge a saved adapter into its base, and write the resulting model to `folder`."""
        from trainables.models.merging import merge_by_blocks

        merge_by_blocks(adapter, base, folder, saved_as)

    def refusal(self, settings: Settings) -> str | None:
        """Say why this method cannot be trained with these settings, or return None."""
        if self.quantizations is None or settings.quantization in self.quantizations:
            return None
        return f"method {self.name} cannot use quantization {settings.quantization}: {self.why_not_quantized}"


def input_widths(trained: Mapping[str, Matrix], *, shared: bool) -> int:
    """Sum the layers' input widths. With `shared`, sibling layers of one input width count once.

    Query, key and value read one tensor, unless each casts it or applies dropout to it.
    """
    if not shared:
        return sum(m.inputs * m.copies for m in trained.values())
    return sum(
        {(name.rpartition(".")[0], m.inputs): m.inputs * m.copies for name, m in trained.items()}.values()
    )


def output_widths(trained: Mapping[str, Matrix]) -> int:
    return sum(m.outputs * m.copies for m in trained.values())
