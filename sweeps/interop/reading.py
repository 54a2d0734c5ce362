"""Reading a peer's config into the draft of a sweep, for `sweepwright init`.

`ConfigReader` is the base of each peer's reader. The functions after it read the training settings that come
from transformers, which all peers spell alike. `data_sets.py` writes their data sets.
"""

import json
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, get_args

from pydantic import PositiveFloat

from sweeps.interop.keys import Hint, Keys, our_value
from trainables.data.templates import placeholder
from trainables.errors import InputError
from trainables.models.adapters import import_peft
from trainables.optimizers import OPTIMIZERS
from trainables.settings import Settings

TAKEN = "only supervised fine-tuning, DPO, ORPO, SimPO and KTO"
UNRESOLVED = "UNRESOLVED"
_SCHEDULES = get_args(Settings.model_fields["schedule"].annotation)


class Document(Protocol):
    """The parsed YAML that a reader reads. `sweeps.config.document.Document` is one."""

    tree: dict[str, Any]

    def error(self, location: tuple[str | int, ...], problem: str) -> InputError:
        """Make an error that begins with the file, the line and the key."""

    def typed(self, location: tuple[str | int, ...], value: Any, kind: Any) -> Any:
        """Convert a value to type `kind`, or raise such an error."""


class Request(Protocol):
    """What the user said beside the config. `sweeps.drafting.draft.Request` is one."""

    @property
    def ignored(self) -> list[str]:
        """The config's keys that may be left out, though they change what is trained."""

    def sets(self, *keys: str) -> bool:
        """Whether one of these keys of the sweep is overridden."""

    def value_of(self, key: str) -> str | None:
        """Return the text with which a key of the sweep is overridden."""


class Draft(Protocol):
    """The sweep that a reader writes into. `sweeps.drafting.draft.Draft` is one."""

    tree: dict[str, Any]
    comments: dict[str, str]

    def set(self, key: str, value: Any, comment: str = "") -> None:
        """Set a dotted key, with a comment to stand beside it."""

    def assume(self, note: str, *keys: str) -> None:
        """Tell the user of an assumption, unless they override one of the keys that it is about."""


class ConfigReader(ABC):
    """One config of a peer, read as Sweepwright's settings.

    A subclass implements what its peer spells in its own way. The reader remembers which keys were read
    through `get`, so that `not_carried` can list all the others and nothing is lost in silence.
    """

    def __init__(self, keys: Keys, path: Path, document: Document, request: Request) -> None:
        self.keys, self.path, self.document, self.request = keys, path, document, request
        self._asked: dict[str, str] = {}
        self._read: set[str] = set()
        self._dropped: dict[str, str] = {}

    @abstractmethod
    def read_loss(self) -> str | None:
        """Return our name for the preference loss, or None for supervised fine-tuning. Refuse any other."""

    def other_purpose(self) -> str | None:
        """Say what the config is for, if that is not training."""
        return None

    @cached_property
    def loss(self) -> str | None:
        return self.read_loss()

    @abstractmethod
    def has_adapter(self) -> bool:
        """Whether the config trains LoRA, and not all weights."""

    @abstractmethod
    def quantization(self) -> dict[str, Any]:
        """Return the settings `quantization` and `double_quantization`, where they apply."""

    @abstractmethod
    def targets(self) -> str | list[str]:
        """Return the names of the layers that get an adapter."""

    @abstractmethod
    def write_data(self, draft: Draft) -> None:
        """Set `data.train`, `data.eval` if there is one, how the rows are read, and `train.loss_on`."""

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
        """Whether the peer adds a supervised loss to SimPO, as TRL's CPOTrainer does by default."""
        return bool(self.get("cpo_alpha", float) != 0)

    def default_targets(self) -> list[str]:
        """Return peft's targets for this type of model, or Llama's if the model is not on this machine."""
        if not (kind := (self.model_config or {}).get("model_type")):
            return ["q_proj", "v_proj"]
        known = import_peft().utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        return list(known.get(kind, ["q_proj", "v_proj"]))

    @cached_property
    def model_config(self) -> dict[str, Any] | None:
        """The model's `config.json`, if it is on this machine, in a folder or in the hub's cache."""
        from huggingface_hub import try_to_load_from_cache

        name, revision = self.setting("model", str), self.setting("revision", str)
        found: object = self.located(f"{name}/config.json")
        with suppress(ValueError):  # a name that the hub cannot have, or a damaged file
            found = found or try_to_load_from_cache(name, "config.json", revision=revision)
            if isinstance(found, str | Path):
                return dict(json.loads(Path(found).read_bytes()))
        return None

    def batch_size(self) -> tuple[int, str]:
        """Return the rows of an optimizer step on one device, and a phrase that shows the arithmetic."""
        rows, steps = (
            self.get(key, int) or 1 for key in (self.keys.micro_batch, "gradient_accumulation_steps")
        )
        return rows * steps, f"{rows} a pass × {steps} accumulated"

    def variants(self) -> Iterator[tuple[str, str]]:
        """Yield each variant of LoRA that is switched on, with the key that switches it on."""
        for method in ("dora", "rslora", "pissa"):
            yield from (
                (method, key) for key in self.keys.keys_for(f"method: {method}") if self.get(key, bool)
            )
        yield from (
            ("lora_plus", key) for key in self.keys.keys_for("lora_plus_ratio") if self.get(key, float)
        )

    def has(self, key: str) -> bool:
        return self.document.tree.get(key) is not None

    def get(self, key: str, kind: Any) -> Any:
        """Return the key's value as type `kind`, or the peer's default. The key counts as carried over."""
        self._read.add(key)
        value = self.document.tree[key] if self.has(key) else self.keys.defaults.get(key)
        return self.document.typed((key,), value, kind)

    def key_of(self, ours: str) -> str | None:
        """Return the peer's key for our setting: the one in the config, or else one that has a default."""
        keys = self.keys.keys_for(ours)
        ranked = [*filter(self.has, keys), *(key for key in keys if self.keys.defaults[key] is not None)]
        return ranked[0] if ranked else None

    def setting(self, ours: str, kind: Any) -> Any:
        """Like `get`, but by our name for the setting."""
        key = self.key_of(ours)
        return self.get(key, kind) if key else None

    def switch(self, ours: str) -> bool | None:
        """Read an on/off setting: None if it is absent or `auto`, and true for a mode such as `offload`."""
        given = [self.get(key, str).lower() for key in self.keys.keys_for(ours) if self.has(key)]
        states = [word not in ("false", "no", "off", "0") for word in given if word != "auto"]
        return any(states) if states else None

    def drop(self, key: str, why: str) -> None:
        """Note that a key, which may be dotted, is not carried over, or only in part."""
        self._dropped[key] = why

    def ask(self, key: str, problem: str, remedy: str = "", *settled_by: str) -> None:
        """Note a key, which may be dotted, that changes what is trained and cannot be carried over.

        `init` stops at these, unless the user gives `--ignore KEY` or one of our keys that are `settled_by`.
        """
        if key in self.request.ignored or self.request.sets(*settled_by):
            self.drop(key, "Left out, as you asked.")
        else:
            self._asked[key] = str(self.error(key, f" {problem}. {remedy}".rstrip()))

    def ask_if_set(self, problems: Mapping[str, str]) -> None:
        """Ask about each of these top-level keys that the config switches on."""
        for keys, problem in problems.items():
            for key in keys.split():
                if _is_on(self.document.tree.get(key)):
                    self.ask(key, problem)

    def refuse_unanswered(self) -> None:
        if self._asked:
            command = f"To train without {'it' if len(self._asked) == 1 else 'them'}, add"
            flags = " ".join(f"--ignore {shlex.quote(key)}" for key in self._asked)
            raise InputError("\n".join([*self._asked.values(), f"{command} {flags} to this command."]))

    def error(self, key: str, problem: str) -> InputError:
        """Make an error that begins with the file, the line and the dotted key."""
        return self.document.error(_location(key), problem)

    def typed(self, key: str, value: Any, kind: Any) -> Any:
        return self.document.typed(_location(key), value, kind)

    def drop_others(self, at: str, entry: dict[str, Any], known: set[str]) -> None:
        """Drop every key of the nested `entry` that is not `known`."""
        for key in entry:
            if key not in known:
                self.drop(f"{at}.{key}", "")

    def refusal(self, key: str, what: str) -> InputError:
        """Make the error for a key that asks for a kind of training that `init` cannot convert."""
        return self.document.error((key,), f" asks for {what}, and init takes {TAKEN}, in full or with LoRA.")

    def not_carried(self, hints: Mapping[str, Hint]) -> dict[str, list[str]]:
        """Group the keys that were not carried over by reason. Values are left out, as some are secrets."""
        unread = {
            key: _reason(hints.get(key, Hint())) if self.has(key) else "Left empty."
            for key in self.document.tree
            if key not in self._read
        }
        by_reason: dict[str, list[str]] = {}
        for key, why in (self._dropped | {k: v for k, v in unread.items() if k not in self._dropped}).items():
            by_reason.setdefault(why or "No equivalent is known.", []).append(key)
        return by_reason

    def located(self, name: str) -> Path | None:
        """Find a path from where the peer may be run: this directory, the config's, or one above that."""
        bases = [Path.cwd(), *self.path.absolute().parents[:3]]
        return next((path for base in bases if (path := base / Path(name).expanduser()).exists()), None)


def _location(key: str) -> tuple[str | int, ...]:
    return tuple(int(part) if part.isdecimal() else part for part in key.split("."))


def _reason(hint: Hint) -> str:
    return f"See {hint.ours.partition(':')[0]}. {hint.remark}".strip() if hint.ours else hint.remark


class Entry:
    """A section of a config that says what is trained on, such as one of its data sets.

    Unlike a top-level key, which is only listed if it is not read, any key that is left here is asked about.
    """

    def __init__(self, config: ConfigReader, at: str, given: dict[str, Any]) -> None:
        self.config, self.at, self.given = config, at, given
        self._read: set[str] = set()

    def get(self, key: str, kind: Any) -> Any:
        self._read.add(key)
        return self.config.typed(f"{self.at}.{key}", self.given.get(key), kind)

    def column(self, key: str, default: str) -> str:
        """Return the column that `key` names, as a template."""
        return placeholder(self.get(key, str) or default)

    def pass_over(self, *keys: str) -> None:
        """Count keys as read that were read in another way, or that cannot change the rows."""
        self._read.update(keys)

    def ask_about_the_rest(self) -> None:
        for key, value in self.given.items():
            if key not in self._read and _is_on(value):
                self.config.ask(
                    f"{self.at}.{key}", "has no equivalent here, and may change what is trained on"
                )


def _is_on(value: object) -> bool:
    return bool(value) and str(value).lower() != "false"


def mark_unresolved(draft: Draft, key: str, name: str, why: str) -> None:
    """Mark a value that could not be found on this machine, for the user to check."""
    draft.comments[key] = f"{UNRESOLVED}: {why}"
    draft.assume(f"{UNRESOLVED}: {key} is {name}: {why}.", key)


def write_training(config: ConfigReader, draft: Draft) -> None:
    """Set the `train` section, leaving out most settings for which the peer's default is ours too."""

    def carry(ours: str, kind: Any) -> None:
        key, value = config.key_of(ours), config.setting(ours, kind)
        if key and (config.has(key) or value != Settings.model_fields[ours].default):
            draft.set(f"train.{ours}", value, "" if config.has(key) else f"{config.keys.title}'s default")

    if (config.setting("steps", int) or 0) > 0:
        carry("steps", int)
        if config.has(key := str(config.key_of("epochs"))):
            config.drop(key, "max_steps takes its place.")
    else:
        carry("epochs", float)
    rows, arithmetic = config.batch_size()
    draft.set("train.batch_size", rows, f"{arithmetic}, on one GPU")
    draft.assume(
        f"batch_size is {rows}: {arithmetic}. If you train on several GPUs, multiply it by their number.",
        "train.batch_size",
    )
    carry("max_length", int)
    model = config.model_config or {}
    context = model.get("max_position_embeddings") or model.get("n_positions")
    if context and context < (length := config.setting("max_length", int)):
        draft.set("train.max_length", context, "the model's context")
        draft.assume(f"max_length is {context}, the model's context, and not {length}.", "train.max_length")
    _note_packing(config, draft, rows)
    _schedule(config, draft)
    _optimizer(config, draft)
    for ours in ("weight_decay", "clip"):
        carry(ours, float)
    betas = tuple(config.get(key, float) for key in config.keys.keys_for("betas"))
    if betas != Settings().betas:
        draft.set("train.betas", betas)
    bf16, fp16 = config.switch("precision: bf16"), config.switch("precision: fp16")
    if bf16 is not None or fp16:
        draft.set("train.precision", "bf16" if bf16 else "fp16" if fp16 else "fp32")
    if config.switch("gradient_checkpointing"):
        draft.set("train.gradient_checkpointing", True)
    if config.switch("backend: compile"):
        draft.set("train.backend", "compile")
    carry("seed", int)


def _note_packing(config: ConfigReader, draft: Draft, rows: int) -> None:
    keys = [key for key in ("packing", "sample_packing", "neat_packing") if key in config.keys.defaults]
    if packing := [key for key in keys if config.get(key, bool)]:
        tokens = rows * config.setting("max_length", int)
        for key in packing:
            config.drop(key, "Most models train without padding anyway, and a step has batch_size rows.")
        draft.comments["train.batch_size"] += "; with packing, yours is larger"
        draft.assume(
            f"With {packing[0]}, your real batch is larger: up to {tokens:,} tokens of rows a step, and here "
            f"{rows} rows. To match it, set batch_size to {tokens:,} over the mean length of a row."
        )


def _schedule(config: ConfigReader, draft: Draft) -> None:
    key, theirs = str(config.key_of("schedule")), config.setting("schedule", str)
    if (schedule := our_value("schedule", theirs)) in _SCHEDULES:
        draft.set("train.schedule", schedule, "" if config.has(key) else f"{config.keys.title}'s default")
    else:
        config.drop(key, f"There is no schedule {theirs}, so cosine takes its place.")
    keys = config.keys.keys_for("warmup")
    # Steps come before a ratio, unless they are zero.
    given = [config.get(key, float) for key in keys if config.has(key)]
    warmup = max(given, default=config.setting("warmup", float))
    reason = "" if given else f"{config.keys.title}'s default"
    if theirs == "constant":
        warmup, reason = 0, "transformers' constant schedule has none"
    draft.set("train.warmup", warmup, reason)

    options = config.get("lr_scheduler_kwargs", dict[str, Any] | str) or {}
    if isinstance(options, str):
        config.drop("lr_scheduler_kwargs", "See final_lr_ratio and decay_share.")
        options = {}
    config.drop_others("lr_scheduler_kwargs", options, {"min_lr_rate", "min_lr_ratio"})
    floor = (
        options.get("min_lr_rate") or options.get("min_lr_ratio") or config.setting("final_lr_ratio", float)
    )
    if floor:
        draft.set("train.final_lr_ratio", floor)


def _optimizer(config: ConfigReader, draft: Draft) -> None:
    key, theirs = str(config.key_of("optimizer")), config.setting("optimizer", str)
    if (optimizer := our_value("optimizer", theirs)) not in OPTIMIZERS:
        optimizer = "adamw_8bit" if "8bit" in theirs else "adamw"
        config.drop(key, f"There is no optimizer {theirs}, so {optimizer} takes its place.")
    if optimizer != Settings().optimizer:
        draft.set("train.optimizer", optimizer)
