"""What `sweepwright export` and the model card ask about a format."""

from abc import ABC, abstractmethod
from pathlib import Path

from sweeps.exports.loss_check import LossCheck
from sweeps.exports.quantization_cost import QuantizationCost
from sweeps.exports.saved_trial import SavedTrial
from trainables.errors import InputError
from trainables.settings import Precision


class ExportFormat(ABC):
    """Subclass it in a file of this folder, and make one instance there."""

    name: str
    is_trained = True  # it is for the trials of methods that train, or else for those of the others
    only_file: str | None = None  # that is of use without the others. `--to` may name a file with its suffix

    def with_options(self, dtype: Precision | None, quantize: str | None) -> "ExportFormat":
        """The format as `--dtype` and `--quantize` ask for it. By default it takes neither."""
        if dtype or quantize:
            flag = "--quantize" if quantize else "--dtype"
            raise InputError(f"--format {self.name} takes no {flag}. Leave it out, or choose another format.")
        return self

    def refusal(self, saved: SavedTrial) -> str | None:
        return None

    @abstractmethod
    def write(self, saved: SavedTrial, folder: Path) -> None:
        """Fill the empty `folder`."""

    def next_command(self, saved: SavedTrial, path: Path) -> str | None:
        """For a shell: what puts the export at `path` to use."""
        return None

    def notes(self, saved: SavedTrial) -> list[str]:
        """What the user should know of this export."""
        return []


class ModelFormat(ExportFormat):
    """One that holds what the trial saved. It is checked by its loss, and gets a model card."""

    library: str  # that loads it, as the hub names libraries
    language = "python"  # of `loading_code`

    @abstractmethod
    def check(self, saved: SavedTrial, folder: Path) -> LossCheck:
        """Load what was written as its users will, and compare it with the trial."""

    def dtype(self, saved: SavedTrial) -> Precision | None:
        """The type to which `write` has rounded the weights, if it takes `--dtype`."""
        return None

    def quantize(self, saved: SavedTrial, folder: Path) -> QuantizationCost | None:
        """If the options ask for it: make smaller what has passed its check, and measure what that costs."""
        return None

    @abstractmethod
    def loading_code(self, saved: SavedTrial) -> str:
        """For the card, to be run in the folder. Python sets `model` and `tokenizer`."""

    def describe(self, saved: SavedTrial) -> str:
        """For the card: what was done to the trial's weights, if anything."""
        return ""

    def prompting(self, saved: SavedTrial) -> str:
        """For the card: what to send, if the export has a template of its own."""
        return ""


def card_code(saved: SavedTrial, imports: str, *lines: str) -> str:
    """Loads the tokenizer, then runs `lines`."""
    tokenizer = f"tokenizer = transformers.AutoTokenizer.from_pretrained(path{trust_argument(saved)})"
    return "\n".join([f"import {imports}", "", 'path = "."  # this folder', tokenizer, *lines])


def trust_argument(saved: SavedTrial) -> str:
    return ", trust_remote_code=True" if saved.manifest.sweep.trust_remote_code else ""
