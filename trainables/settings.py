"""The settings of one trial. Importing this loads no torch, so a sweep file is checked at once."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from trainables.fields import Checked, Count, NoneByName, Positive, Seed, Share, Whole

Device = Literal["cpu", "cuda", "mps"]
Precision = Literal["fp32", "bf16", "fp16"]
OPTION = "options."  # how a search names the user's own settings
LossOn = Literal["completion", "all"]
AUTO_EPOCHS = (1, 2, 3, 4, 6, 8, 12, 16)  # the lengths that `epochs: auto` tries
LENGTHS = ("steps", "epochs", "tokens", "flops")  # a trial has one of them
# These mean nothing to a method that does not train.
OF_TRAINING = frozenset(
    (
        *("lr", "steps", "epochs", "tokens", "flops", "train_rows"),
        *("batch_size", "micro_batch_size", "micro_batch_tokens", "max_length", "loss_on"),
        *("optimizer", "weight_decay", "betas", "clip", "dropout"),
        *("schedule", "warmup", "final_lr_ratio", "decay_share"),
        *("gradient_checkpointing", "backend", "eval_every", "checkpoint_every", "end_on"),
    )
)
# Unless the user gives them, these are chosen so that a trial fits in memory. The search never varies them.
FITTED = frozenset(("micro_batch_size", "micro_batch_tokens", "gradient_checkpointing", "weight_precision"))


def _number_or_auto(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"{value} is neither a number above 0 nor auto.") from None


class Settings(Checked):
    """Everything that decides what a trial computes. `docs/sweep-file.md` describes each.

    A method, a loss, an optimizer and an architecture are checked against their tables as the file is read.
    """

    model: str | None = None
    method: str = "lora"
    lr: Positive = 1e-3
    seed: Seed = 0

    rank: Count = 8
    alpha: Positive = 32.0
    alpha_ratio: Positive | None = None
    adapter_dropout: Share = 0.0
    targets: str | Annotated[tuple[str, ...], Field(min_length=1)] = "all-linear"
    lora_plus_ratio: Positive = 16.0

    loss: str | None = None  # the next-token loss, unless the task has a choice
    beta: Positive | None = None  # the loss's own
    simpo_gamma: Annotated[float, Field(ge=0)] = 0.5
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0

    shots: Whole = 0
    system: Annotated[str | None, NoneByName] = None

    quantization: Literal["none", "nf4", "fp4", "int8", "figquant"] = "none"
    double_quantization: bool = True
    group_size: Count = 128
    figquant_mode: Literal["low_memory", "fast"] = "low_memory"

    size: Literal["tiny", "10m", "50m", "124m"] | None = None
    architecture: str = "gpt2"
    layers: Count | None = None
    heads: Count | None = None
    width: Count | None = None

    steps: Whole | None = None
    epochs: Annotated[Positive | Literal["auto"] | None, WrapValidator(_number_or_auto)] = None
    tokens: Count | None = None
    flops: Positive | None = None
    train_rows: Annotated[Count | None, NoneByName] = None
    batch_size: Count = 8
    micro_batch_size: Annotated[Count | None, NoneByName] = None
    micro_batch_tokens: Annotated[Count | None, NoneByName] = None
    max_length: Annotated[Count, Field(ge=2)] = 512
    loss_on: LossOn = "completion"

    optimizer: str = "adamw"
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    betas: tuple[Share, Share] = (0.9, 0.999)
    clip: Annotated[Annotated[float, Field(ge=0)] | None, NoneByName] = 1.0
    dropout: Share | None = None
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup: Annotated[float, Field(ge=0)] = 0.1
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    # Of the weights, gradients and moments under method full. Left out, it is fp32 wherever that fits.
    weight_precision: Annotated[Literal["fp32", "bf16"] | None, NoneByName] = None
    gradient_checkpointing: bool = False
    backend: str = "eager"

    eval_every: Annotated[Count | None, NoneByName] = None
    checkpoint_every: Annotated[Count | None, NoneByName] = None
    end_on: Literal["last", "best"] = "last"

    options: dict[str, Any] = Field(default_factory=dict)  # the user's own

    @classmethod
    def of(cls, point: Mapping[str, Any]) -> Self:
        return cls(**nested(point))

    @property
    def finds_length(self) -> bool:
        return self.epochs == "auto"

    @property
    def value_bytes(self) -> int:
        """Of the type that the trial computes in."""
        return 4 if self.precision == "fp32" else 2

    @property
    def learning_bytes(self) -> int:
        """Of the type that holds each weight that learns, its gradient and its moments."""
        return 2 if self.weight_precision == "bf16" else 4

    def as_dict(self) -> dict[str, Any]:
        """What a user's own code gets."""
        return self.model_dump(mode="json")


def flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With `options: {d: 1}` as `options.d: 1`, so that an option is searched and shown like a setting."""
    options = {OPTION + name: value for name, value in (settings.get("options") or {}).items()}
    return {name: value for name, value in settings.items() if name != "options"} | options


def nested(point: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `flat`."""
    options = {name.removeprefix(OPTION): value for name, value in point.items() if name.startswith(OPTION)}
    others = {name: value for name, value in point.items() if not name.startswith(OPTION)}
    return others | ({"options": options} if options else {})
