"""What differs among the supported versions of torch, transformers, bitsandbytes and Ray.

The rest of the code asks here, and never looks at a version number. Each function says which release lacks
its capability, so that it can go once `pyproject.toml` leaves that release behind. Importing this loads none
of those libraries.
"""

import inspect
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any


def has_bitsandbytes() -> bool:
    """Sweepwright requires it, but `python -m trainables.gpu_check` also runs on a GPU image without it."""
    return find_spec("bitsandbytes") is not None


@cache
def varlen_takes_grouped_heads() -> bool:
    """Whether `varlen_attn` accepts fewer heads of keys than of queries. That of torch 2.11 does not."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def set_gradient_checkpointing(model: Any, enabled: bool) -> None:
    """transformers has renamed the two methods since 5.17, and warns of the old names."""
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if enabled:
        getattr(model, f"{kind}_checkpointing_enable")({"use_reentrant": False})
        model.disable_input_require_grads()  # only the reentrant kind needs that
    else:
        getattr(model, f"{kind}_checkpointing_disable")()


def ends_in_norm(experts: Any) -> bool:
    """Whether each expert's output passes a norm. transformers 5.17 has no such model, and no flag."""
    return bool(getattr(experts, "has_post_expert_norm", False))


def ray_survives_a_fork() -> bool:
    """Whether a worker may be forked after `import ray`.

    Up to 2.60, that import reads the worker's job id.
    """
    return tuple(map(int, version("ray").split(".")[:2])) > (2, 60)
