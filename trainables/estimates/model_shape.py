"""The numbers about a model from which costs are predicted. Importing this loads no torch."""

import math
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any, Self

from pydantic import Field

from trainables.fields import Checked
from trainables.methods import METHODS
from trainables.methods.targets import is_target, is_target_stack, listed_targets
from trainables.models.experts import active_share, expert_stacks
from trainables.models.families import ARCHITECTURES, FAMILIES, UNKNOWN, family_of
from trainables.models.families.family import Family, size_of
from trainables.models.layers import Matrix, head_size, layer_configs, layer_shape, tower_parameters
from trainables.settings import Settings


class ModelShape(Checked):
    """Enough of a model to estimate any trial on it. The manifest stores it, so the driver loads no model."""

    parameters: int  # of the text model
    tower_parameters: int = 0
    vocabulary: int
    layers: int
    width: int
    heads: int
    head_size: int
    key_value_heads: int
    matrices: dict[str, Matrix]  # the blocks' linear layers, by their names with * for the block's number
    stacks: dict[str, Matrix] = Field(default_factory=dict)  # the same for experts, with a copy for each
    active_share: float = 1.0  # of the experts, for one token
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
        family, towers = family_of(model), tower_parameters(model)
        layers = {name: layer_shape(layer) or (0, 0) for name, layer in family.target_layers(model).items()}
        dense = cls.dense(model.config, family, layers, model.num_parameters() - towers)
        experts = {"stacks": _by_kind(expert_stacks(model)), "active_share": active_share(model)}
        return dense.model_copy(update=experts | {"tower_parameters": towers})

    @classmethod
    def dense(
        cls, whole: Any, family: Family, layers: Mapping[str, tuple[int, int]], parameters: int
    ) -> Self:
        """From a configuration, and the inputs and outputs of each linear layer in the blocks."""
        config, blocks = whole.get_text_config(), layer_configs(whole)
        heads = getattr(blocks[0], "num_attention_heads", 0)
        return cls(
            parameters=parameters,
            vocabulary=config.vocab_size,
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            heads=heads,
            head_size=round(fmean(map(head_size, blocks))),
            key_value_heads=getattr(blocks[0], "num_key_value_heads", None) or heads,
            matrices=_by_kind({name: Matrix(*size, 1) for name, size in layers.items()}),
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
        return sum(map(math.prod, [*self.matrices.values(), *self.stacks.values()]))

    @property
    def active_weights(self) -> float:
        """Those of the blocks that one token passes through."""
        return self.block_weights - (1 - self.active_share) * sum(map(math.prod, self.stacks.values()))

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
        return self.own_parameters.get(method.name) or self._on_stacks(settings) + sum(
            method.parameters(name, matrix, settings, self.traits) * matrix.copies
            for name, matrix in self.trained(settings).items()
        )

    def active_adapter_parameters(self, settings: Settings) -> float:
        return self.trainable_parameters(settings) - (1 - self.active_share) * self._on_stacks(settings)

    def _on_stacks(self, settings: Settings) -> int:
        method, targets = METHODS[settings.method], listed_targets(settings.targets)
        return sum(
            method.parameters(name, matrix, settings, self.traits) * matrix.copies
            for name, matrix in self.stacks.items()
            if method.trains_experts(settings)
            and any(is_target_stack(name, target, self.traits) for target in targets)
        )


def _by_kind(matrices: dict[str, Matrix]) -> dict[str, Matrix]:
    kinds: dict[str, Matrix] = {}
    for name, matrix in matrices.items():
        kind = re.sub(r"\.\d+\.", ".*.", name)
        if kinds.get(kind, matrix)[:2] != matrix[:2]:  # blocks of unequal sizes
            kind = name
        kinds[kind] = matrix._replace(copies=matrix.copies + (kinds[kind].copies if kind in kinds else 0))
    return kinds
