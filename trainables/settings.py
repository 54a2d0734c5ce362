"""The settings of one trial. Importing this loads no torch, so a sweep file is checked at once."""

from typing import Annotated, Literal

from pydantic import Field

from trainables.fields import Checked, Count, NoneByName, Positive, Seed, Share, Whole

Device = Literal["cpu", "cuda", "mps"]
Precision = Literal["fp32", "bf16", "fp16"]
LossOn = Literal["completion", "all"]


class Settings(Checked):
    """Everything that decides what a trial computes. `docs/sweep-file.md` describes each."""

    model: str | None = None
    method: Literal["full", "lora", "dora", "rslora", "lora_plus", "pissa", "ia3"] = "lora"
    lr: Positive = 1e-3
    seed: Seed = 0

    rank: Count = 8
    alpha: Positive = 32.0
    alpha_ratio: Positive | None = None
    adapter_dropout: Share = 0.0
    targets: str | Annotated[tuple[str, ...], Field(min_length=1)] = "all-linear"
    lora_plus_ratio: Positive = 16.0

    quantization: Literal["none", "nf4", "fp4", "int8", "figquant"] = "none"
    double_quantization: bool = True
    group_size: Count = 128
    figquant_mode: Literal["low_memory", "fast"] = "low_memory"

    size: Literal["tiny", "10m", "50m", "124m"] | None = None
    architecture: Literal["gpt2", "llama"] = "gpt2"
    layers: Count | None = None
    heads: Count | None = None
    width: Count | None = None

    steps: Whole | None = None
    epochs: Positive | None = None
    tokens: Count | None = None
    flops: Positive | None = None
    batch_size: Count = 8
    micro_batch_size: Annotated[Count | None, NoneByName] = None
    max_length: Annotated[Count, Field(ge=2)] = 512
    loss_on: LossOn = "completion"

    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw", "muon"] = "adamw"
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    betas: tuple[Share, Share] = (0.9, 0.999)
    clip: Annotated[Annotated[float, Field(ge=0)] | None, NoneByName] = 1.0
    dropout: Share | None = None
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup: Annotated[float, Field(ge=0)] = 0.1
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    gradient_checkpointing: bool = False
    backend: str = "eager"

    eval_every: Annotated[Count | None, NoneByName] = None
    checkpoint_every: Annotated[Count | None, NoneByName] = None
    end_on: Literal["last", "best"] = "last"

    def pass_tokens(self, device: str) -> int:
        """Without a micro_batch_size, a step is split into passes of up to about this many tokens."""
        if device == "cpu":
            # Small passes stay in the processor's cache, but each one casts every weight that learns.
            return 1024 if self.method == "full" else 512
        return 4096 if device == "cuda" else 2048
