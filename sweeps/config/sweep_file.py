"""From a sweep file, a recipe's name or a mapping to a checked `Sweep`, or to one message saying why not."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from search_spaces.conditions import FINETUNING_ONLY, PRETRAINING_ONLY
from search_spaces.distributions import KINDS, Distribution
from sweeps.config.document import Document, Location, parse, read_document
from sweeps.config.overrides import ALTERNATIVES, Overrides, apply_override, as_strings
from sweeps.config.recipes import recipe_path, recipes
from sweeps.config.sweep import Sweep
from trainables.errors import InputError, MissingFileError, suggestion
from trainables.settings import Settings

SweepSource = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class SweepFile:
    sweep: Sweep
    base: Path  # what relative paths start from
    document: Document


def read_sweep(source: SweepSource, overrides: Overrides = ()) -> SweepFile:
    if isinstance(source, Mapping):
        document, base, name = Document("sweep"), Path.cwd(), "sweep"
        document.tree = parse(json.dumps(source, default=str, ensure_ascii=False), document, (), "sweep")
    else:
        path = _locate(source)
        document, base, name = read_document(path), path.parent.absolute(), path.stem
    for override in as_strings(overrides):
        apply_override(document, override)
    return SweepFile(_checked(document, name), base, document)


def _locate(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if str(source) in recipes():
        return recipe_path(str(source))
    if path.is_dir():
        raise InputError(f"{source} is a folder. Give a sweep file or a recipe's name.")
    hint = "" if path.suffix else f" {suggestion(str(source), recipes())}"
    raise MissingFileError(f"{source}: no such sweep file or recipe.{hint}")


def _checked(document: Document, name: str) -> Sweep:
    # A section with nothing under it is a section left out.
    tree: dict[str, Any] = {"name": name} | {
        k: v for k, v in document.tree.items() if v is not None or k not in Sweep.model_fields
    }
    if isinstance(tree.get("arms"), dict):
        tree["arms"] = {arm: {} if given is None else given for arm, given in tree["arms"].items()}
    sweep: Sweep = _validated(Sweep, tree, document, ())
    for arm in sweep.arms:
        if not re.fullmatch(r"\w[\w+-]{0,39}", arm):
            raise document.error(
                ("arms", arm), " names folders too: use up to 40 letters, digits, _, + and -."
            )
    typed = {
        "train": _section(sweep.train, sweep, document, ("train",)),
        "arms": {arm: _section(given, sweep, document, ("arms", arm)) for arm, given in sweep.arms.items()},
    }
    sweep = sweep.model_copy(update=typed)
    _check_across_sections(sweep, document)
    return sweep


def _check_across_sections(sweep: Sweep, document: Document) -> None:
    if sweep.task == "pretrain":
        for key in ("model", "revision", "metrics"):
            if getattr(sweep, key):
                raise document.error((key,), " is for fine-tuning. Remove it, or task: pretrain.")
    elif None in sweep.values_of("model"):
        raise document.error(("model",), " is missing. Name a hub model or a folder to fine-tune.")
    names = [metric.name for metric in sweep.metrics]
    if len(set(names)) < len(names):
        raise document.error(("metrics",), " has two entries of the same name.")
    for objective in sweep.search.objective:
        if objective not in sweep.directions():
            raise document.error(
                ("search", "objective"),
                f": {objective} is not measured. A task metric must be listed under metrics too. "
                + suggestion(objective, sweep.directions()),
            )


def _section(given: dict[str, Any], sweep: Sweep, document: Document, at: Location) -> dict[str, Any]:
    """The settings of `train`, an arm or a baseline."""
    typed = {}
    for name, value in given.items():
        location = (*at, name)
        if name == "baseline" and len(at) == 2:
            if not isinstance(value, dict | None):
                raise document.error(location, " should hold settings, such as {lr: 2e-4, rank: 16}.")
            typed[name] = value and _section(value, sweep, document, location)
        elif name not in Settings.model_fields:
            known = [*Settings.model_fields, *(["baseline"] if len(at) == 2 else [])]
            raise document.error(location, f" is not a setting. {suggestion(_USUAL.get(name, name), known)}")
        elif name in (FINETUNING_ONLY if sweep.task == "pretrain" else PRETRAINING_ONLY):
            raise document.error(location, f" has no meaning for task: {sweep.task}.")
        elif not isinstance(value, dict):
            typed[name] = _setting(name, value, document, at)
        elif len(at) == 3:
            raise document.error(location, " must be one value: a baseline is a single trial.")
        else:
            typed[name] = _distribution(name, value, document, at).as_written()
    for group in ALTERNATIVES:
        if len(both := [name for name in group if typed.get(name) is not None]) > 1:
            raise document.error((*at, both[1]), f" and {both[0]} say the same thing in two ways. Keep one.")
    return typed


# What other tools call our settings.
_USUAL = {
    "learning_rate": "lr",
    "r": "rank",
    "lora_r": "rank",
    "max_steps": "steps",
    "target_modules": "targets",
}


def _setting(name: str, value: Any, document: Document, at: Location) -> Any:
    if isinstance(value, list) and name not in ("targets", "betas"):
        raise document.error(
            (*at, name), " is a list. To try each value, write {choice: [...]} or {grid: [...]}."
        )
    if isinstance(value, str) and value.lower() in get_args(Settings.model_fields[name].annotation):
        value = value.lower()  # LoRA and NF4, as papers spell them
    return getattr(_validated(Settings, {name: value}, document, at), name)


def _distribution(name: str, written: dict[str, Any], document: Document, at: Location) -> Distribution:
    location = (*at, name)
    if len(written) != 1:
        raise document.error(location, f" should be a value, or one of {', '.join(KINDS)} with its values.")
    ((key, values),) = written.items()
    kind = next((kind for kind in KINDS if kind == key), None)
    if kind is None:
        raise document.error((*location, key), f" is not a distribution. {suggestion(key, KINDS)}")
    if not isinstance(values, list):
        raise document.error(location, f": {kind} takes a list, such as {{{kind}: [1, 2]}}.")
    typed = [_setting(name, value, document, at) for value in values]
    if kind in ("uniform", "loguniform") and any(isinstance(value, int) for value in typed):
        raise document.error(location, f" is a whole number, so it takes int or choice, not {kind}.")
    if kind == "int" and all(isinstance(value, float) for value in typed):
        if not all(value.is_integer() for value in typed):
            raise document.error(location, ": int takes whole bounds. For fractions use uniform.")
        typed = [int(value) for value in typed]
    try:
        return Distribution(kind, tuple(typed))
    except ValueError as error:
        raise document.error(location, f": {error}.") from error


def _validated(model: type[BaseModel], values: dict[str, Any], document: Document, at: Location) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        # A misspelt key also makes the right one missing; the misspelling is the one to show.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    location, known = _follow(model, values, error["loc"], error["type"] == "missing")
    if error["type"] == "extra_forbidden":
        name = str(location[-1])
        moved = name in Settings.model_fields and model is Sweep
        problem = " is not a key here. " + (
            "Put it under train or an arm." if moved else suggestion(name, known)
        )
    elif error["type"] == "missing":
        problem = " is missing."
    elif error["type"] == "value_error":
        problem = f": {error['ctx']['error']}"
    else:
        expected = re.sub(r"^Input | or instance of \w+|, unable to .*", "", error["msg"])
        found = "empty" if error["input"] in (None, {}, []) else f"{error['input']!r:.80}"
        problem = (
            f" is {found}; it {expected}." if expected.startswith("should") else f" is {found}. {expected}."
        )
    raise document.error((*at, *location), problem)


def _follow(model: Any, values: Any, path: Location, missing: bool) -> tuple[Location, list[str]]:
    """What of pydantic's `path` is in the file (it adds unions' members), and the keys allowed there."""
    location: list[str | int] = []
    known: list[str] = []
    for step in path:
        present = (
            step in values if isinstance(values, dict) else isinstance(values, list) and type(step) is int
        )
        if not present and not (missing and step == path[-1]):
            continue
        location.append(step)
        values = values[step] if present else None
        if isinstance(step, str) and (fields := _fields(model)):
            known, model = list(fields), fields[step].annotation if step in fields else None
    return tuple(location), known


def _fields(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation.model_fields
    return next(filter(None, map(_fields, get_args(annotation))), {})
