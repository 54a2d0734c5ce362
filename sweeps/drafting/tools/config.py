"""Another tool's config, which remembers what was read of it, so that the rest can be listed."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PositiveFloat, TypeAdapter, ValidationError

from sweeps.config.document import Document
from sweeps.config.other_tools import KEYS
from sweeps.config.tool_defaults import Tool
from sweeps.config.validation import problem_of
from sweeps.drafting.draft import Draft
from trainables.errors import InputError
from trainables.models.adapters import import_peft

TAKEN = "only supervised fine-tuning, DPO, ORPO, SimPO and KTO"


class ToolConfig(ABC):
    """What all three tools spell alike is in `training.py`. A subclass has what is its tool's own."""

    tool: ClassVar[Tool]

    def __init__(self, path: Path, document: Document) -> None:
        self.path, self.document = path, document
        self._read: set[str] = set()
        self._dropped: dict[str, str] = {}

    @abstractmethod
    def read_loss(self) -> str | None:
        """Our name for its preference loss, or None for supervised fine-tuning. Refuses any other by name."""

    @cached_property
    def loss(self) -> str | None:
        return self.read_loss()

    @abstractmethod
    def has_adapter(self) -> bool: ...

    @abstractmethod
    def quantization(self) -> dict[str, Any]:
        """Our settings for it."""

    @abstractmethod
    def targets(self) -> str | list[str]: ...

    @abstractmethod
    def write_data(self, draft: Draft) -> None:
        """`data.train`, `data.eval` if there is one, how the rows are read, and `train.loss_on`."""

    def rate(self) -> float | None:
        given: float | None = self.setting("lr", PositiveFloat)
        return given

    def alpha(self, rank: int) -> float | None:
        given: float | None = self.setting("alpha", float)
        return given

    def beta(self) -> float | None:
        given: float | None = self.setting("beta", PositiveFloat)
        return given

    def adds_sft_to_simpo(self) -> bool:
        """As TRL's CPOTrainer does by default."""
        return bool(self.get("cpo_alpha", float) != 0)

    def default_targets(self) -> list[str]:
        """peft's, by the model's type. If the model is not here, those of Llama and most others."""
        if not (kind := (self.model_config or {}).get("model_type")):
            return ["q_proj", "v_proj"]
        known = import_peft().utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        return list(known.get(kind, ["q_proj", "v_proj"]))

    @cached_property
    def model_config(self) -> dict[str, Any] | None:
        """Its `config.json`, if that is on this machine, in a folder or in the hub's cache."""
        from huggingface_hub import try_to_load_from_cache

        name, revision = self.setting("model", str), self.setting("revision", str)
        found: object = self.located(f"{name}/config.json")
        with suppress(ValueError):  # a name that the hub cannot have, or a damaged file
            found = found or try_to_load_from_cache(name, "config.json", revision=revision)
            if isinstance(found, str | Path):
                return dict(json.loads(Path(found).read_bytes()))
        return None

    def batch_size(self) -> tuple[int, str]:
        """On one device, and its arithmetic."""
        rows, steps = (
            self.get(key, int) or 1 for key in (self.tool.micro_batch, "gradient_accumulation_steps")
        )
        return rows * steps, f"{rows} a pass × {steps} accumulated"

    def variants(self) -> Iterator[tuple[str, str]]:
        """Each variant of LoRA that is switched on, with its key."""
        for method in ("dora", "rslora", "pissa"):
            yield from (
                (method, key) for key in self.tool.keys_for(f"method: {method}") if self.get(key, bool)
            )
        yield from (
            ("lora_plus", key) for key in self.tool.keys_for("lora_plus_ratio") if self.get(key, float)
        )

    def has(self, key: str) -> bool:
        return self.document.tree.get(key) is not None

    def get(self, key: str, kind: Any) -> Any:
        """Its value or its tool's default, if there is one. The key now counts as carried over."""
        self._read.add(key)
        value = self.document.tree[key] if self.has(key) else self.tool.defaults.get(key)
        return self.checked((key,), value, kind)

    def checked(self, at: tuple[str, ...], value: Any, kind: Any) -> Any:
        try:
            return None if value is None else TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise self.document.error(at, problem_of(error.errors()[0])) from None

    def key_of(self, ours: str) -> str | None:
        """The one that is given, or else the one that has a default."""
        keys = self.tool.keys_for(ours)
        ranked = [*filter(self.has, keys), *(key for key in keys if self.tool.defaults[key] is not None)]
        return ranked[0] if ranked else None

    def setting(self, ours: str, kind: Any) -> Any:
        key = self.key_of(ours)
        return self.get(key, kind) if key else None

    def switch(self, ours: str) -> bool | None:
        """None if it is left to the tool. A word such as `offload` says how, and so means true."""
        given = [self.get(key, str).lower() for key in self.tool.keys_for(ours) if self.has(key)]
        states = [word not in ("false", "no", "off", "0") for word in given if word != "auto"]
        return any(states) if states else None

    def drop(self, key: str, why: str) -> None:
        """It was read, and is not carried over, or not whole. `key` may be dotted."""
        self._dropped[key] = why

    def drop_others(self, at: str, entry: dict[str, Any], known: set[str]) -> None:
        for key in entry:
            if key not in known:
                self.drop(f"{at}.{key}", "")

    def refusal(self, key: str, what: str) -> InputError:
        return self.document.error(
            (key,),
            f" asks for {what}, and init takes {TAKEN}, in full or with LoRA.",
        )

    def not_carried(self) -> dict[str, list[str]]:
        """Keys by the reason. Their values are never repeated, since some are secrets."""
        unread = {
            key: _advice(key) if self.has(key) else "Left empty."
            for key in self.document.tree
            if key not in self._read
        }
        by_reason: dict[str, list[str]] = {}
        for key, why in (self._dropped | {k: v for k, v in unread.items() if k not in self._dropped}).items():
            by_reason.setdefault(why or "No equivalent is known.", []).append(key)
        return by_reason

    def located(self, name: str) -> Path | None:
        """Their paths start from where the tool is run: here, beside the config, or above it."""
        bases = [Path.cwd(), *self.path.absolute().parents[:3]]
        return next((path for base in bases if (path := base / Path(name).expanduser()).exists()), None)


def _advice(key: str) -> str:
    ours, remark = KEYS.get(key, ("", ""))
    return f"See {ours.partition(':')[0]}. {remark}".strip() if ours else remark
