"""The numbers about a model and its data from which costs are predicted. Importing this loads no torch."""

import re
from typing import Any, NamedTuple, Self

import numpy as np

from trainables.data.examples import TrialData
from trainables.fields import Checked
from trainables.methods.targets import is_target, layer_shape, linear_layers, listed_targets
from trainables.models.architectures import llama_mlp_width, shape_of
from trainables.settings import Settings

_SAMPLED_ROWS = 2000
_KEPT_ROWS = 32


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    copies: int


class ModelShape(Checked):
    parameters: int
    vocabulary: int
    layers: int
    width: int
    heads: int
    head_size: int
    key_value_heads: int
    matrices: dict[str, Matrix]  # the blocks' linear layers, by their names with * for the block's number
    attention_dropout: float = 0.0
    packed: bool = True

    @classmethod
    def of(cls, model: Any) -> Self:
        """From a model, which needs no weights."""
        from trainables.forward.paths import packs

        config = model.config.get_text_config()
        matrices: dict[str, Matrix] = {}
        for name, layer in linear_layers(model).items():
            inputs, outputs = layer_shape(layer) or (0, 0)
            kind = re.sub(r"\.\d+\.", ".*.", name)
            known = matrices.get(kind, Matrix(inputs, outputs, 0))
            if known[:2] != (inputs, outputs):  # blocks of unequal sizes
                kind, known = name, Matrix(inputs, outputs, 0)
            matrices[kind] = known._replace(copies=known.copies + 1)
        heads = getattr(config, "num_attention_heads", 0)
        return cls(
            parameters=model.num_parameters(),
            vocabulary=config.vocab_size,
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            heads=heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1),
            key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
            matrices=matrices,
            attention_dropout=getattr(config, "attn_pdrop", None)
            or getattr(config, "attention_dropout", None)
            or 0,
            packed=packs(model),
        )

    @classmethod
    def from_scratch(cls, settings: Settings, vocabulary: int) -> Self:
        """Of the model that pretraining builds with these settings."""
        layers, heads, width = shape_of(settings)
        if settings.architecture == "gpt2":
            mlp, vectors = 4 * width, settings.max_length + 13 * layers + 2
            sizes = {
                "attn.c_attn": (width, 3 * width),
                "attn.c_proj": (width, width),
                "mlp.c_fc": (width, mlp),
            }
        else:
            mlp, vectors = llama_mlp_width(layers, width, settings.max_length), 2 * layers + 1
            sizes = {f"attn.{name}_proj": (width, width) for name in "qkvo"}
            sizes |= {"mlp.gate_proj": (width, mlp), "mlp.up_proj": (width, mlp)}
        sizes["mlp.down_proj"] = (mlp, width)
        return cls(
            parameters=(vocabulary + vectors) * width + layers * sum(i * o for i, o in sizes.values()),
            vocabulary=vocabulary,
            layers=layers,
            width=width,
            heads=heads,
            head_size=width // heads,
            key_value_heads=heads,
            matrices={name: Matrix(*size, layers) for name, size in sizes.items()},
        )

    @property
    def block_weights(self) -> int:
        return sum(m.inputs * m.outputs * m.copies for m in self.matrices.values())

    def trained(self, settings: Settings) -> dict[str, Matrix]:
        """The matrices that learn, or have an adapter."""
        if settings.method == "full":
            return self.matrices
        targets, chosen = listed_targets(settings.targets), {}
        for kind, matrix in self.matrices.items():
            if any(is_target(kind, target) for target in targets):
                chosen[kind] = matrix
            elif single := sum(is_target(kind, re.sub(r"\b\d+\.", "*.", target)) for target in targets):
                chosen[kind] = matrix._replace(copies=single)
        return chosen

    def trainable_parameters(self, settings: Settings) -> int:
        if settings.method == "full":
            return self.parameters
        trained = self.trained(settings).values()
        if settings.method == "ia3":
            return sum(
                m.outputs * m.copies for m in trained
            )  # nearly: the MLP's last layer scales its inputs
        magnitudes = settings.method == "dora"
        return sum(
            (settings.rank * (m.inputs + m.outputs) + magnitudes * m.outputs) * m.copies for m in trained
        )


class RowSizes(Checked):
    """In tokens. For pretraining, where the settings decide the rows, `lengths` is empty."""

    train_tokens: int
    held_out_tokens: dict[str, int]
    vocabulary: int = 0  # pretraining only
    rows: int = 0
    lengths: tuple[int, ...] = ()  # of the train rows: evenly spaced quantiles
    longest: int = 0  # of any split
    answer_share: float = 1.0

    @classmethod
    def of(cls, data: TrialData, max_length: int) -> Self:
        from trainables.data.finetune.store import Dataset
        from trainables.data.pretrain.store import Corpus

        if isinstance(data, Corpus):
            held_out = {split: count for split, count in data.token_counts.items() if split != "train"}
            return cls(
                train_tokens=data.token_counts["train"], held_out_tokens=held_out, vocabulary=data.vocab_size
            )
        assert isinstance(data, Dataset)
        lengths = {split: data.index(split)["length"] for split in data.splits}
        train = lengths["train"]
        rows = (
            data.training(max_length, "completion")
            if len(data.training_rows(max_length, "completion"))
            else []
        )
        sample = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
        answers, tokens = (
            sum(int(row.supervised.sum()) for row in sample),
            sum(len(row.ids) for row in sample),
        )
        return cls(
            train_tokens=int(train.sum()),
            held_out_tokens={split: int(found.sum()) for split, found in lengths.items() if split != "train"},
            rows=len(train),
            lengths=tuple(
                np.quantile(train, (np.arange(_KEPT_ROWS) + 0.5) / _KEPT_ROWS).round().astype(int).tolist()
            ),
            longest=max(int(found.max()) for found in lengths.values()),
            answer_share=answers / tokens if tokens else 1.0,
        )
