"""Models with random weights, rows of random words, and real jobs on them."""

import json
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from trainables.capabilities import has_bitsandbytes
from trainables.data.spec import DataSpec
from trainables.gpu_check.outcome import SkippedError
from trainables.hardware.detection import native_precision
from trainables.models.adapters import import_peft
from trainables.models.quantization.spec import BITSANDBYTES_FORMATS
from trainables.models.source import ModelSource
from trainables.runners.worker import importing
from trainables.settings import Device, Settings
from trainables.tasks.finetune import FINETUNE
from trainables.tasks.preference import PREFERENCE
from trainables.training.job import Job, Record
from trainables.training.loop import run_trial
from trainables.training.trial_model import ModelCache

_WORDS = 500
_NEED_BITSANDBYTES = {*BITSANDBYTES_FORMATS, "adamw_8bit", "paged_adamw"}
# Every token goes to every expert, so that rounding cannot send it to another.
_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
# Each reaches attention in its own way: plain, with grouped heads, through a window, with a cap, with sinks.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt2": {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "llama": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"attn_logit_softcapping": 1.0},
    "qwen3_moe": _EXPERTS,
    "gpt_oss": _EXPERTS | {"sliding_window": 8, "max_position_embeddings": 131072},
}


class Shape(NamedTuple):
    layers: int = 2
    width: int = 64
    heads: int = 4
    key_value_heads: int = 2
    inner: int = 192
    vocabulary: int = 2048
    tied: bool = False
    deviation: float = 0.08  # of the weights: enough for a small model to have a likeliest token


class Rows(NamedTuple):
    """With loss on all but the first quarter."""

    number: int = 8
    longest: int = 40
    even: bool = False  # all as long as the longest


@dataclass
class Rig:
    device: Device
    folder: Path
    _trials: Any = field(default_factory=count)

    def __post_init__(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        transformers.utils.logging.disable_progress_bar()
        transformers.utils.logging.set_verbosity_error()
        with importing():
            import_peft()

    def model(self, architecture: str, shape: Shape, *, weights: bool = True) -> ModelSource:
        path = self.folder / "-".join(map(str, (architecture, *shape)))
        if not path.exists():
            config = _config(architecture, shape)
            torch.manual_seed(0)
            (transformers.AutoModelForCausalLM.from_config(config) if weights else config).save_pretrained(
                path
            )
            _tokenizer().save_pretrained(path)
        return ModelSource(name=path.name, path=path)

    def job(self, source: ModelSource, rows: Rows, **settings: Any) -> Job:
        """Of one step on all the rows, in the device's own precision, unless `settings` say otherwise."""
        if not has_bitsandbytes() and _NEED_BITSANDBYTES & {*settings.values()}:
            raise SkippedError("bitsandbytes is not installed")
        files = {
            split: self._rows(split, one)
            for split, one in (("train", rows), ("eval", rows._replace(number=8)))
        }
        task, rejected = (PREFERENCE, " {other}") if "loss" in settings else (FINETUNE, None)
        spec = DataSpec(**files, prompt="{prompt}", completion=" {answer}", rejected=rejected)  # type: ignore[arg-type]
        (tokens,) = task.prepare(spec, self.folder, {"": source}, rows.longest + 1).values()
        usual = {
            "steps": 1,
            "batch_size": rows.number,
            "max_length": rows.longest + 1,
            "lr": 1e-3,
            "rank": 16,
        }
        return Job(
            task=task.name,
            settings=Settings.model_validate(usual | {"precision": native_precision(self.device)} | settings),
            source=source,
            data_dir=tokens,
            folder=self.folder / f"trial-{next(self._trials)}",
            device=self.device,
            threads=1 if self.device == "cpu" else 4,
            measures_lengths=False,
            saves_model=False,
        )

    def _rows(self, split: str, rows: Rows) -> str:
        path = self.folder / f"{split}-{'-'.join(map(str, rows))}.jsonl"
        chance = np.random.default_rng(len(split))
        shortest = rows.longest if rows.even else max(8, rows.longest // 8)
        if not path.exists():
            with path.open("w") as file:
                for length in chance.integers(shortest, rows.longest + 1, rows.number):
                    words = [f"w{word}" for word in chance.integers(1, _WORDS, length)]
                    prompt, answer = " ".join(words[: length // 4]), " ".join(words[length // 4 :])
                    other = " ".join(words[: length // 2 : -1])
                    print(json.dumps({"prompt": prompt, "answer": answer, "other": other}), file=file)
        return str(path)


def _config(architecture: str, shape: Shape) -> Any:
    sizes = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.tied,
        "initializer_range": shape.deviation,
        "max_position_embeddings": 2048,
        # GPT-2 reads none of these three.
        "intermediate_size": shape.inner,
        "num_key_value_heads": shape.key_value_heads,
        "head_dim": shape.width // shape.heads,
    }
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    return transformers.AutoConfig.for_model(architecture, **sizes | ends | ARCHITECTURES[architecture])


def _tokenizer() -> Any:
    """A word for each token of the smallest model, so that an answer's text tells its tokens."""
    words = {"<end>": 0} | {f"w{number}": number for number in range(1, Shape().vocabulary)}
    tokenizer = Tokenizer(models.WordLevel(words, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def finished(job: Job, cache: ModelCache | None = None) -> tuple[Record, list[float]]:
    """A whole trial's last record, and the loss of each step that it took."""
    records = list(run_trial(job, cache))
    if records[-1].status != "finished":
        raise RuntimeError(f"The trial is {records[-1].status}: {records[-1].error}")
    points = (point for record in records for point in record.points)
    return records[-1], [point.metrics["loss"] for point in points if "loss" in point.metrics]
