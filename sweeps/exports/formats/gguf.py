"""One file for llama.cpp, with the template and the stop tokens that training used."""

import gc
import math
import shlex
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from sweeps.exports.formats.export_format import ModelFormat
from sweeps.exports.formats.merged import MERGED
from sweeps.exports.gguf_file.architectures import GGUF_ARCHITECTURES, Architecture
from sweeps.exports.gguf_file.quantizing import checked_quantization, new_gguf, quantize_file
from sweeps.exports.gguf_file.vocabulary import Vocabulary
from sweeps.exports.loss_check import LossCheck, check_loss
from sweeps.exports.prompting import encoder_of, prompting_of
from sweeps.exports.quantization_cost import Change, QuantizationCost, SampledRows
from sweeps.exports.saved_trial import SavedTrial
from sweeps.exports.templates import jinja_template
from trainables.errors import InputError, SweepError
from trainables.models.families import overflows_fp16
from trainables.models.loading import dense_config
from trainables.settings import Precision

FILE = "model.gguf"


class Gguf(ModelFormat):
    """`with_options` makes one for each export, and `write` finds what the later calls need."""

    name = "gguf"
    library = "gguf"
    language = "sh"
    only_file: str | None = FILE

    def __init__(self, dtype: Precision | None = None, quantize: str | None = None) -> None:
        self._dtype, self._quantization = dtype, quantize and checked_quantization(quantize)

    def with_options(self, dtype: Precision | None, quantize: str | None) -> ModelFormat:
        return type(self)(dtype, quantize)

    def dtype(self, saved: SavedTrial) -> Precision:
        return self._saved_as

    def write(self, saved: SavedTrial, folder: Path) -> None:
        from sweeps.exports.gguf_file.weights import add_weights

        source = saved.architecture
        self._config = dense_config(source).get_text_config()
        self._architecture = _architecture_of(self._config, saved.settings.model or saved.trial.id)
        # fp16 keeps three more bits of a merged adapter than bf16 does.
        in_16_bits: Precision = "bf16" if overflows_fp16(self._config) else "fp16"
        self._saved_as: Precision = self._dtype or ("fp32" if saved.own_dtype == "fp32" else in_16_bits)
        vocabulary, encoder = Vocabulary.read(saved.data.tokenizer_dir), encoder_of(saved)
        self._tokenizer, self._prompting = encoder.tokenizer, prompting_of(saved, encoder)
        with new_gguf(folder / FILE, self._architecture.name) as writer:
            self._describe_model(writer, saved)
            self._describe_prompts(writer, saved, vocabulary)
            with tempfile.TemporaryDirectory(dir=folder) as merged:
                if saved.method.is_adapter:
                    saved.method.save_merged(saved.weights, saved.base, Path(merged), self._saved_as)
                    source = source.model_copy(update={"path": Path(merged)})
                add_weights(writer, source, self._architecture, self._saved_as)

    def _describe_model(self, writer: Any, saved: SavedTrial) -> None:
        from gguf import LlamaFileType as Type

        config = self._config
        types = {"fp32": Type.ALL_F32, "fp16": Type.MOSTLY_F16, "bf16": Type.MOSTLY_BF16}
        writer.add_name(f"{saved.manifest.sweep.name} {saved.trial.id}")
        writer.add_file_type(types[self._saved_as])
        writer.add_context_length(self._architecture.context(config))
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        self._architecture.describe(config, writer)

    def _describe_prompts(self, writer: Any, saved: SavedTrial, vocabulary: Vocabulary) -> None:
        prompting, stops = self._prompting, _stop_ids(saved)
        vocabulary.describe(writer, self._config.vocab_size, self._tokenizer, saved.data.questions("eval"))
        bos = self._tokenizer.bos_token_id
        writer.add_bos_token_id(stops[0] if bos is None else bos)
        writer.add_add_bos_token(prompting.adds_bos)
        writer.add_add_eos_token(False)
        places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, token in zip(places, stops, strict=False):
            add(token)
        templates = {"default": jinja_template(prompting.layout), "tool_use": prompting.tool_template}
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
        writer.add_sampling_temp(0.0)
        writer.add_sampling_penalty_repeat(1.0)

    def check(self, saved: SavedTrial, folder: Path) -> LossCheck:
        return check_loss(saved, partial(self._read, folder, self._saved_as), self._saved_as)

    def quantize(self, saved: SavedTrial, folder: Path) -> QuantizationCost | None:
        if not self._quantization:
            return None
        file, dtype = folder / FILE, self._saved_as
        sample, size = SampledRows(saved, self._tokenizer), file.stat().st_size
        before = sample.scored(self._read(folder, dtype))
        quantize_file(file, self._quantization)
        after = sample.scored(self._read(folder, "fp16" if dtype == "fp32" else dtype), like=before)
        if not math.isfinite(loss := sum(total for total, _ in after.losses)):
            raise SweepError(f"In {self._quantization} the loss is {loss}, so the export was not kept.")
        size_mb = Change(before=size / 2**20, after=file.stat().st_size / 2**20)
        return sample.cost(self._quantization, size_mb, before, after)

    def _read(self, folder: Path, held_as: Precision) -> Any:
        from sweeps.exports.gguf_file.weights import read_model

        gc.collect()  # any model that was read before
        return read_model(folder / FILE, self._config, self._architecture, held_as)

    def loading_code(self, saved: SavedTrial) -> str:
        return self.next_command(saved, Path())

    def next_command(self, saved: SavedTrial, path: Path) -> str:
        file = shlex.quote(str(path / FILE if path.is_dir() else path))
        return f"llama-server -m {file} --jinja --temp 0 --repeat-penalty 1 -n {saved.max_new_tokens}"

    def describe(self, saved: SavedTrial) -> str:
        return MERGED.describe(saved)

    def prompting(self, saved: SavedTrial) -> str:
        system = " The system prompt of training is its default." if self._prompting.system else ""
        return f"A message is {self._prompting.message}. The template adds the rest.{system}"

    def notes(self, saved: SavedTrial) -> list[str]:
        notes, config = list(self._prompting.notes), self._config
        if (context := self._architecture.context(config)) < config.max_position_embeddings:
            notes.append(
                f"llama.cpp lacks this model's sliding window, so its context is {context:,} tokens."
            )
        if self._quantization and "eval" in saved.data.trained_on:
            notes.append("The eval rows were trained on, so quantizing may cost more on new ones.")
        if any(row.confidence is not None for row in saved.eval_scores.predictions[:1]):
            notes.append("The trial chose among its labels. A server writes freely, and may give other text.")
        return notes


def _architecture_of(config: Any, model: str) -> Architecture:
    if config.model_type not in GGUF_ARCHITECTURES:
        raise InputError(
            f"GGUF does not cover {model}, whose family is {config.model_type}. It covers "
            f"{', '.join(GGUF_ARCHITECTURES)}. Use --format merged, and llama.cpp's convert_hf_to_gguf.py."
        )
    if reason := (architecture := GGUF_ARCHITECTURES[config.model_type]).refusal(config):
        raise InputError(f"GGUF does not cover {model}: {reason}. Use --format merged.")
    return architecture


def _stop_ids(saved: SavedTrial) -> list[int]:
    """The file has room for three, so those that end the eval answers come first."""
    examples = saved.data.scoring("eval", saved.settings.max_length)
    ends = {int(example.ids[example.supervised][-1]) for example in examples}
    return sorted(saved.data.stop_ids, key=lambda token: token not in ends)


GGUF = Gguf()
