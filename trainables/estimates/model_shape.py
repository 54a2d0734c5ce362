"""The numbers about a model from which costs are predicted. Importing this loads no torch."""

import re
from typing import Any, Self

from pydantic import Field

from trainables.fields import Checked
from trainables.methods import METHODS
from trainables.methods.targets import is_target, listed_targets
from trainables.models.families import ARCHITECTURES, FAMILIES, UNKNOWN, family_of
from trainables.models.families.family import Family
from trainables.models.layers import Matrix, layer_shape
from trainables.models.sizes import size_of
from trainables.settings import Settings


class ModelShape(Checked):
    """Enough of a model to estimate any trial on it. The manifest stores it, so the driver loads no model."""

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
    family: str = ""
    own_parameters: dict[str, int] = Field(default_factory=dict)  # by user's method: the most that it trains

    @property
    def traits(self) -> Family:
        return FAMILIES.get(self.family, UNKNOWN)

    @classmethod
    def of(cls, model: Any) -> Self:
        """From a model, which needs no weights."""
        config, family = model.config.get_text_config(), family_of(model)
        matrices: dict[str, Matrix] = {}
        for name, layer in family.target_layers(model).items():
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
            packed=family.packs,
            family=family.name,
        )

    @classmethod
    def from_scratch(cls, settings: Settings, vocabulary: int) -> Self:
        """Of the model that pretraining builds with these settings."""
        (layers, heads, width), family = size_of(settings), ARCHITECTURES[settings.architecture]
        sizes, vectors = family.block_matrices(settings), family.vectors(settings)
        return cls(
            parameters=(vocabulary + vectors) * width + layers * sum(i * o for i, o in sizes.values()),
            vocabulary=vocabulary,
            layers=layers,
            width=width,
            heads=heads,
            head_size=width // heads,
            key_value_heads=heads,
            matrices={name: Matrix(*size, layers) for name, size in sizes.items()},
            packed=family.packs,
            family=family.name,
        )

    @property
    def block_weights(self) -> int:
        return sum(m.inputs * m.outputs * m.copies for m in self.matrices.values())

    def trained(self, settings: Settings) -> dict[str, Matrix]:
        """The matrices that learn, or have an adapter."""
        if not METHODS[settings.method].is_adapter:
            return self.matrices
        targets, chosen = listed_targets(settings.targets), {}
        for kind, matrix in self.matrices.items():
            if any(is_target(kind, target, self.traits) for target in targets):
                chosen[kind] = matrix
            elif single := sum(
                is_target(kind, re.sub(r"\b\d+\.", "*.", target), self.traits) for target in targets
            ):
                chosen[kind] = matrix._replace(copies=single)
        return chosen

    def trainable_parameters(self, settings: Settings) -> int:
        method = METHODS[settings.method]
        if not method.is_adapter:
            return self.parameters
        return self.own_parameters.get(method.name) or sum(
            method.parameters(name, matrix, settings, self.traits) * matrix.copies
            for name, matrix in self.trained(settings).items()
        )
