"""The model of one trial: a base, the method applied to it, and how it is saved."""

import json
import shutil
import tempfile
from collections import deque
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from trainables.capabilities import set_gradient_checkpointing
from trainables.data.examples import TrialData
from trainables.data.finetune.prompted import PromptedData
from trainables.hardware.devices import DTYPES
from trainables.hardware.host_memory import anonymous_mb, host_memory_mb
from trainables.hardware.memory import MIB, release_memory
from trainables.methods import METHODS
from trainables.models.adapters import import_peft, save_adapter, with_adapter
from trainables.models.families import model_config
from trainables.models.layers import text_parameters
from trainables.models.loading import copy_processor_files
from trainables.models.quantization.base import Base, load_base, weights_digest
from trainables.models.quantization.spec import Quantization
from trainables.models.reloading import MODEL_NOTE
from trainables.models.shards import Shards
from trainables.models.streaming import ModelWriter, by_block, distinct_weights
from trainables.storage.files import new_folder
from trainables.training.job import Job
from trainables.training.process_group import ProcessGroup

_REWRITE_THE_BASE = ("pissa", "olora")  # of peft's ways to start a LoRA


class ModelCache:
    """Keeps one frozen base and one tokenizer between the trials of a warm worker."""

    def __init__(self) -> None:
        self._kept: tuple[object, Base] | None = None
        self.host_memory_mb = 0.0  # as it was when the process last held no model
        self._tokenizer: tuple[object, Any] | None = None
        self.tokenizer_mb = 0.0

    def take(self, key: object) -> Base | None:
        """Return the cached base if it matches `key`, and otherwise None.

        The cache is emptied either way, so a base that a trial cannot use does not take up its memory.
        """
        kept, self._kept = self._kept, None
        return kept[1] if kept and kept[0] == key else None

    def put(self, key: object, base: Base) -> None:
        self._kept = (key, base)

    def tokenizer(self, data: TrialData, trusted: bool) -> Any:
        key = (data.tokenizer_dir, data.tokenizer_fingerprint, trusted)
        if self._tokenizer is None or self._tokenizer[0] != key:
            self._tokenizer = None
            release_memory(torch.device("cpu"))
            before = anonymous_mb()
            loaded = transformers.AutoTokenizer.from_pretrained(data.tokenizer_dir, trust_remote_code=trusted)
            release_memory(torch.device("cpu"))
            self._tokenizer, self.tokenizer_mb = (key, loaded), max(0.0, anonymous_mb() - before)
        return self._tokenizer[1]


class TrialModel:
    """Loads or builds a trial's base model, applies the method to it, and saves the result.

    `model` is a transformers model with any adapter applied in place. Trainable weights are fp32, unless
    `weight_precision` says otherwise.
    """

    def __init__(self, job: Job, data: TrialData, cache: ModelCache, group: ProcessGroup) -> None:
        # For every method: a process's libraries are part of its peak, which must not depend on its past.
        peft = import_peft()
        self._job, self._data, self._cache, self._group = job, data, cache, group
        sharded = group.size > 1 and job.uses_fsdp
        self.shards = Shards(group.rank, group.size, torch.device(job.device)) if sharded else None
        settings = job.settings
        self.method = METHODS[settings.method]
        self._base = self._load()
        self.model = self._base.model
        self.vocabulary_size = len(self.tokenizer)
        self.metrics = dict(self._base.metrics)
        self._adapted: Any = None
        self._first_adapter: tempfile.TemporaryDirectory[str] | None = None
        torch.manual_seed(settings.seed)
        if not self.method.trains:
            self.model.requires_grad_(False)
        elif self.method.is_adapter:
            self._adapt(peft)
        else:
            for parameter in text_parameters(self.model):
                parameter.requires_grad_()
        self._digest: str | None = None
        if settings.gradient_checkpointing:
            set_gradient_checkpointing(self.model, True)
        self.model.train()
        self.metrics["trainable_parameters"] = sum(p.numel() for p in self.trainable.values())

    @property
    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    @cached_property
    def tokenizer(self) -> Any:
        return self._cache.tokenizer(
            self._data, bool(self._job.source and self._job.source.trust_remote_code)
        )

    def _load(self) -> Base:
        job, settings = self._job, self._job.settings
        device = torch.device(job.device)
        dtype = DTYPES[settings.precision if self.method.is_adapter else settings.weight_precision or "fp32"]
        self._key = (job.source, Quantization.of(settings), dtype, device, settings.dropout)
        if base := self._cache.take(self._key if job.source and not self.shards else None):
            return base
        release_memory(device)
        if device.type == "cpu":
            self._cache.host_memory_mb = host_memory_mb(self._cache.tokenizer_mb)
        if job.source is None:
            torch.manual_seed(settings.seed)
            config = model_config(settings, len(self.tokenizer), self.tokenizer.eos_token_id)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
            if self.shards:
                self.shards.take(model, dict(model.named_parameters()))
            count = model.num_parameters()
            sizes = {"weights_mb": dtype.itemsize * count / MIB, "serving_mb": 2 * count / MIB}
            sizes["bits_per_weight"] = 8.0 * dtype.itemsize
            return Base(model.to(device), sizes | {"quantization_error": 0.0})
        base = load_base(job.source, Quantization.of(settings), dtype, device, self.shards)
        if settings.dropout is not None:
            _set_dropout(base.model, settings.dropout)
        return base

    def _adapt(self, peft: Any) -> None:
        job = self._job
        assert job.source is not None
        config = self.method.peft_config(job.settings, self.model, job.import_from)
        self._adapted = with_adapter(self.model, config)
        config.base_model_name_or_path, config.revision = job.source.base_name, job.source.revision
        for parameter in self.model.parameters():
            if parameter.requires_grad:  # peft leaves biases and copied layers in the base's type
                parameter.data = parameter.data.float()
        for module in self.model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.cast_input_dtype_enabled = self.method.casts_inputs
        if str(getattr(config, "init_lora_weights", "")).startswith(_REWRITE_THE_BASE):
            # With the adapter as it began, peft can save one that fits the original weights.
            config.init_lora_weights = True
            self._first_adapter = tempfile.TemporaryDirectory()
            self._adapted.save_pretrained(self._first_adapter.name, save_embedding_layers=False)

    def note_base(self) -> None:
        """Hash an adapter's frozen base for `check_base`. Call it once the weights are placed and sharded."""
        self._digest = weights_digest(self.model) if self._adapted else None

    def check_base(self) -> dict[str, float]:
        """Raise if the frozen base has changed since `note_base`, and otherwise return a metric saying so."""
        if self._digest is None:
            return {}
        if weights_digest(self.model) != self._digest:
            raise RuntimeError("The frozen base weights changed during training.")
        return {"base_unchanged": 1.0}

    def save(self, path: Path, whole: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Save the model for stock transformers or peft, with its tokenizer and a note on how it was trained.

        All workers call this together, and `whole` joins their shares of a weight.
        """
        job, weights = self._job, {} if self.method.is_adapter else distinct_weights(self.model)
        blocks = ({name: whole(weights[name].detach()) for name in names} for names in by_block(weights))
        if not self._group.leads:
            deque(blocks, maxlen=0)
            return
        note = {
            "format": 1,
            "method": job.settings.method,
            "precision": job.settings.precision,
            "base_model": job.source and job.source.base_name,
            "revision": job.source and job.source.revision,
            "quantization": Quantization.of(job.settings).model_dump(mode="json"),
        }
        with new_folder(path, recorded=True) as folder:
            if isinstance(self._data, PromptedData):
                self._data.prompt.save(folder)
            elif self._adapted:
                save_adapter(self._adapted, folder, self._first_adapter.name if self._first_adapter else None)
            else:
                writer = ModelWriter(self.model, folder)
                for block in blocks:
                    writer.add(block)
                writer.close()
            if job.source:
                copy_processor_files(job.source, folder)
            for file in self._data.tokenizer_dir.iterdir():  # transformers saved these
                (shutil.copytree if file.is_dir() else shutil.copyfile)(file, folder / file.name)
            (folder / MODEL_NOTE).write_text(json.dumps(note, indent=1) + "\n")

    def return_to_cache(self) -> None:
        """Take the adapter off, and keep the base for the next trial."""
        if self._first_adapter:
            self._first_adapter.cleanup()
        if self.method.reuses_base and not self.shards:
            if self._adapted:
                self._adapted.unload()
            set_gradient_checkpointing(self.model, False)
            self._cache.put(self._key, self._base)


def _set_dropout(model: Any, rate: float) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = rate
        # Llama and its kin hold a number, not a layer.
        for name in ("attention_dropout", "hidden_dropout", "activation_dropout", "dropout"):
            if isinstance(vars(module).get(name), int | float):
                setattr(module, name, rate)
