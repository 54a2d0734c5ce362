"""What the search, the estimates, the loop and the exports ask about a way to train."""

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
    """A way to train. Subclass it in a file of this folder, and make one instance there; `dora.py` is short.

    `tests/trainables/test_contract.py` then trains, resumes and reloads it, and checks its estimates.
    """

    name: str
    prior: Prior  # for a user's trainer, and in sweeps from before presets were stored
    rate_ratio = 1.0  # its best rate over LoRA's
    uses: frozenset[str] = frozenset()  # of the settings that not every method has
    trains = True  # else a trial takes no step, and saves a prompt in place of weights
    is_adapter = True  # the base stays frozen, in the compute type
    trains_matrices = True
    reuses_base = True  # peft can take the adapter off again, and leave the base as it was loaded
    can_shard_base = True  # its adapter starts without reading the weights, which no FSDP worker has whole
    can_fuse = False  # with the frozen matrix, on the packed path
    casts_inputs = True  # peft's cast of an adapter's input matters, and is not undone by autocast
    # The settings that decide how the model rounds before its first step, if not exactly as its base does.
    starts_by: tuple[str, ...] | None = ()  # None if unknown
    quantizations: tuple[str, ...] | None = None  # None for all
    why_not_quantized = ""

    @abstractmethod
    def peft_config(self, settings: Settings, model: Any, import_from: Path) -> Any:
        """None if the model learns as it is. `import_from` is the folder of the user's code."""

    @abstractmethod
    def parameters(self, name: str, matrix: Matrix, settings: Settings, family: Family) -> int:
        """How many learn for one target layer."""

    @abstractmethod
    def kept_per_token(self, trained: Mapping[str, Matrix], settings: Settings, *, fused: bool) -> float:
        """The bytes that all target layers together keep of a token, for the backward pass."""

    def is_random(self, settings: Settings) -> bool:
        """Whether another seed may score otherwise. If not, a finalist gets one confirm trial."""
        return True

    def ignores(self, setting: str) -> bool:
        """Of the settings that every method which trains has."""
        return not self.trains and (setting in OF_TRAINING or setting.startswith(OPTION))

    def best_rate(self, scale: Scale) -> float:
        return self.rate_ratio * LORA_LAW.at(scale.active_parameters, scale.batch_rows, scale.steps)

    def trains_experts(self, settings: Settings) -> bool:
        """Whether stacked experts learn too, where `targets` names them."""
        return not self.is_adapter

    def scratch_per_weight(self, *, fused: bool) -> float:
        """Bytes for each weight of a target layer, held only while that layer computes."""
        return 0

    def lr_ratio(self, parameter: str, settings: Settings) -> float:
        return 1.0

    def save_merged(
        self, adapter: Path, base: ModelSource, folder: Path, saved_as: Precision = "fp32"
    ) -> None:
        """Write the plain model of a saved adapter."""
        from trainables.models.merging import merge_by_blocks

        merge_by_blocks(adapter, base, folder, saved_as)

    def refusal(self, settings: Settings) -> str | None:
        if self.quantizations is None or settings.quantization in self.quantizations:
            return None
        return f"method {self.name} cannot use quantization {settings.quantization}: {self.why_not_quantized}"


def input_widths(trained: Mapping[str, Matrix], *, shared: bool) -> int:
    """Their sum. Query, key and value read one `shared` tensor, unless each casts it or drops from it."""
    if not shared:
        return sum(m.inputs * m.copies for m in trained.values())
    return sum(
        {(name.rpartition(".")[0], m.inputs): m.inputs * m.copies for name, m in trained.items()}.values()
    )


def output_widths(trained: Mapping[str, Matrix]) -> int:
    return sum(m.outputs * m.copies for m in trained.values())
