"""Drafts a sweep from the config of Axolotl, LLaMA-Factory or TRL, for `sweepwright init`.

The peer's reader in `sweeps.interop` says what the config means. This module makes a sweep of that: one arm,
whose baseline is the config's settings and whose search lies around them.
"""

import re
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from sweeps.config.document import read_document
from sweeps.drafting.draft import Draft, Request
from sweeps.interop import PEERS, key_hints, model_keys, peer_of
from sweeps.interop.reading import ConfigReader, mark_unresolved, write_training
from sweeps.wording import setting
from trainables.data.readers.sources import READERS
from trainables.errors import InputError
from trainables.losses import PREFERENCE_LOSSES
from trainables.losses.loss import PreferenceLoss
from trainables.methods import METHODS
from trainables.models.loading import WAY_OUT, refuse_unusable_quantization
from trainables.tasks.preference import PREFERENCE

_BELOW, _ABOVE = 4, 10  # the range around their rate. Usual rates are more often too low than too high
_THEIR_BETA = 0.1  # the default of all three tools, for every loss
_QUANTIZED_NAME = re.compile(
    r"(?<![a-z\d])(gptq|awq|aqlm|hqq|eetq|gguf|exl[23]|(nv)?fp[48]|int[48]|w\da\d+|8bit)", re.I
)
_OUTSIDE_BLOCKS = ("embed_tokens", "lm_head")
# Files that lie beside a peer's configs, by the keys that they all have.
_LAUNCHER = "only says how training is launched. Give the config that names the model and the data."
_OTHER_FILES = {
    "distributed_type": f"is accelerate's config, which {_LAUNCHER}",
    "zero_optimization": f"is DeepSpeed's config, which {_LAUNCHER}",
    "model train_dataset": "is in the format of LLaMA-Factory's v1 trainer, which init does not read. Give a "
    "config with model_name_or_path and dataset, or give init the data file.",
    "model peft_config": "is in the format of LLaMA-Factory's v1 trainer, and names no data to train on.",
}


def from_config(path: Path, request: Request) -> Draft:
    config = _open(path, request)
    is_preference = bool(config.loss)
    title = f"{config.keys.title}'s {path.name} as a sweep. To run it: sweepwright run sweep.yaml"
    draft = Draft(title, request)
    draft.set("name", path.stem[:100])
    if is_preference:
        draft.set("task", PREFERENCE.name)
    _write_model(config, draft)
    config.write_data(draft)
    if "eval" not in draft.tree["data"]:
        draft.set("data.eval", 0.1, "steers the search")
    draft.set("data.test", 0.1, "only the verdict sees these")
    draft.assume("A tenth of the rows is held out as data.test, on which the gain is measured.", "data.test")
    write_training(config, draft)
    _write_arm(config, draft)
    config.refuse_unanswered()
    if left := config.not_carried(key_hints()):
        draft.footer = ["Not carried over:", *(f"  {', '.join(keys)}: {why}" for why, keys in left.items())]
    return draft


def _open(path: Path, request: Request) -> ConfigReader:
    *others, last = (peer.title for peer in PEERS.values())
    neither = (
        f"{path} is no {', '.join(others)} or {last} config, which has {' or '.join(model_keys())}, and "
        f"no data file, whose name ends in one of {', '.join(READERS)}."
    )
    if path.suffix.lower() not in (".yaml", ".yml", ".json") or not path.stat().st_size:
        raise InputError(neither)
    document = read_document(path)
    document.refuse_mistakes()
    if "arms" in document.tree:
        raise InputError(f"{path} is a sweep file already. To run it: sweepwright run {path}")
    if peer := peer_of(document.tree):
        config = peer.reader(peer.keys, path, document, request)
        if purpose := config.other_purpose():
            raise InputError(f"{path} is {peer.title}'s config for {purpose}. Give the one that trains it.")
        return config
    for keys, what in _OTHER_FILES.items():
        if document.tree.keys() >= set(keys.split()):
            raise InputError(f"{path} {what}")
    raise InputError(neither)


def _write_model(config: ConfigReader, draft: Draft) -> None:
    name = config.setting("model", str)
    if not draft.request.sets("model"):
        _refuse_quantized(name, config.model_config)
    if local := config.located(f"{name}/config.json"):
        draft.set("model", str(local.parent))
    elif config.model_config:
        draft.set("model", name)
    else:
        draft.set("model", name)
        mark_unresolved(
            draft, "model", name, "neither a folder here nor in the hub's cache, and not looked up"
        )
    if revision := config.setting("revision", str):
        draft.set("revision", revision)
    if config.setting("trust_remote_code", bool):
        draft.set("trust_remote_code", True, "lets the model run code that it brings")
        draft.assume("As in your config, the model may run code that it brings.", "trust_remote_code")


def _refuse_quantized(name: str, model_config: dict[str, Any] | None) -> None:
    """Refuse a model that is stored quantized. If it is not on this machine, only its name can tell."""
    if model_config:
        refuse_unusable_quantization(name, model_config.get("quantization_config"))
    elif found := _QUANTIZED_NAME.search(name.rpartition("/")[2]):
        raise InputError(
            f"model: by its name, {name} is stored quantized ({found[0]}), and cannot be trained. {WAY_OUT} "
            "--model names the model to use, also if this one is not quantized."
        )


def _write_arm(config: ConfigReader, draft: Draft) -> None:
    rate = _required(config, "lr", config.rate())
    fixed, baseline = _adapter(config) if config.has_adapter() else ({"method": "full"}, {})
    name = fixed["method"]
    name = f"q{name}" if "quantization" in fixed else name
    usual = METHODS[fixed["method"]].prior.first["lr"]
    if config.loss:
        name, loss = config.loss, PREFERENCE_LOSSES[config.loss]
        usual *= loss.rate_ratio
        fixed = {"loss": name, **fixed, **_of_loss(config, loss)}
        baseline |= {"beta": fixed.pop("beta")} if "beta" in fixed else {}
        if name == "simpo" and config.adds_sft_to_simpo():
            draft.assume(
                f"{config.keys.title} adds a supervised loss to SimPO unless cpo_alpha is 0. "
                "Here there is none, as in the paper, so the baseline differs from your run."
            )
    for key, value in fixed.items():
        draft.set(f"arms.{name}.{key}", value)
    baseline = {"lr": rate} | baseline
    draft.set(f"arms.{name}.baseline", baseline, "yours: tried first, and the gain over it is reported")
    # A default rate may be far below what suits the method, so the range reaches our own first guess too.
    bounds = (min(rate, usual) / _BELOW, max(rate * _ABOVE, usual))
    draft.set(f"arms.{name}.lr", {"loguniform": [float(f"{bound:.2g}") for bound in bounds]})
    if rank := baseline.get("rank"):
        draft.set(f"arms.{name}.rank", {"choice": sorted({max(1, rank // 2), rank, 2 * rank})})
    if beta := baseline.get("beta"):
        low, high = loss.beta_range
        draft.set(f"arms.{name}.beta", {"loguniform": [min(low, beta / 2), max(high, 2 * beta)]})
    yours = ", ".join(f"{key} {setting(value)}" for key, value in baseline.items())
    draft.notes.insert(0, f"Read as {config.keys.title}'s config for {name}. Your baseline is {yours}.")


def _of_loss(config: ConfigReader, loss: PreferenceLoss) -> dict[str, float]:
    given = {name: config.setting(name, float) for name in sorted(loss.uses - {"beta"})}
    given["beta"] = config.beta() or _THEIR_BETA if "beta" in loss.uses else None
    return {name: value for name, value in given.items() if value is not None}


def _adapter(config: ConfigReader) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the config's LoRA settings into those that stay fixed and those that the search starts from."""
    variants = list(config.variants())
    method = variants[0][0] if variants else "lora"
    for _, key in variants[1:]:
        config.drop(key, f"An arm has one variant of LoRA, and this has {method}.")
    rank = _required(config, "rank", config.setting("rank", PositiveInt))
    alpha = _required(config, "alpha", config.alpha(rank))
    fixed = {"method": method, **config.quantization(), "targets": _targets(config), "alpha": alpha}
    if fixed.get("double_quantization"):  # as by default
        del fixed["double_quantization"]
    if (dropout := config.setting("adapter_dropout", float)) and config.loss:
        if config.has(key := str(config.key_of("adapter_dropout"))):
            config.drop(key, "Dropout is off for preferences, as it is in TRL's trainers.")
    elif dropout:
        fixed["adapter_dropout"] = dropout
    if "lora_plus_ratio" in METHODS[method].uses:
        fixed["lora_plus_ratio"] = config.setting("lora_plus_ratio", float)
    return fixed, {"rank": rank, "alpha": alpha}


def _targets(config: ConfigReader) -> str | list[str]:
    given, key = config.targets(), config.keys.keys_for("targets")[0]
    names = [given] if isinstance(given, str) else given
    kept = [name for name in names if name not in _OUTSIDE_BLOCKS and re.fullmatch(r"[\w.-]+", name)]
    targets = "all-linear" if not kept or "all-linear" in kept else kept
    if left := [name for name in names if name not in kept]:
        config.drop(
            key, f"Without {', '.join(left)}: targets are layers of the blocks, by their plain names."
        )
    return targets


def _required(config: ConfigReader, ours: str, value: Any) -> Any:
    if value is None:
        key = config.keys.keys_for(ours)[0]
        raise config.document.error((key,), f" is missing, and {config.keys.title} has no default for it.")
    return value
