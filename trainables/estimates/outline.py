"""What checking a sweep needs to know of a model, without its weights.

Any model can be built without weights and looked at, but that imports torch and its compiler, which takes
seconds. For the most common families the configuration is enough.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from trainables.estimates.model_shape import ModelShape
from trainables.methods.targets import Targetable
from trainables.models.experts import other_stacks
from trainables.models.families import FAMILIES
from trainables.models.families.layouts import layout_of
from trainables.models.files import empty_model
from trainables.models.loading import refuse_unusable_quantization
from trainables.models.source import ModelSource


class Outline(NamedTuple):
    config: Any  # transformers' configuration, only to be read
    shape: ModelShape
    targetable: Targetable
    embedding_rows: int
    has_other_stacks: bool = False  # of experts, which lack transformers' usual interface
    has_linear_attention: bool = False


def outline_of(source: ModelSource) -> Outline:
    with suppress(OSError, KeyError, ValueError):  # building the model meets the same fault, and explains it
        if not source.trust_remote_code and (found := _from_config(source.name, source.light_config())):
            return found
    return built_outline(source)


def built_outline(source: ModelSource) -> Outline:
    model = empty_model(source)
    return Outline(
        model.config,
        ModelShape.of(model),
        Targetable.of(model),
        embedding_rows=model.get_input_embeddings().weight.shape[0],
        has_other_stacks=bool(other_stacks(model)),
        has_linear_attention=any(
            type(module).__name__.endswith("GatedDeltaNet") for module in model.modules()
        ),
    )


def _from_config(name: str, config: Any) -> Outline | None:
    if not (layout := layout_of(config)):
        return None
    refuse_unusable_quantization(name, getattr(config, "quantization_config", None))
    family = FAMILIES[config.model_type]
    shape = ModelShape.dense(config, family, layout.layers, layout.parameters)
    return Outline(config, shape, Targetable(family.name, family, list(layout.layers), []), config.vocab_size)
