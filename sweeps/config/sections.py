"""The settings under `train`, an arm or a baseline: from text to values and distributions."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from pydantic import ValidationError

from search_spaces.distributions import KINDS, Distribution
from sweeps.config.document import Document, Location, Quoted, problem_of
from sweeps.config.hints import choice_hint, key_hint
from sweeps.config.overrides import ALTERNATIVES
from sweeps.config.rules import SettingRules
from sweeps.config.sweep import Sweep
from sweeps.interop.keys import VALUE_HINTS
from trainables.extensions.table import Table
from trainables.losses import PREFERENCE_LOSSES
from trainables.methods import METHODS
from trainables.models.families import ARCHITECTURES
from trainables.optimizers import OPTIMIZERS
from trainables.settings import Settings

_TABLES: dict[str, Table[Any]] = {
    "method": METHODS,
    "optimizer": OPTIMIZERS,
    "architecture": ARCHITECTURES,
    "loss": PREFERENCE_LOSSES,
}
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d{0,99})", re.ASCII)
_FRACTION = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def typed_section(given: dict[str, Any], sweep: Sweep, document: Document, at: Location) -> dict[str, Any]:
    """The settings of `train`, an arm or a baseline, without those that are noted as mistakes."""
    typed = {}
    for name, value in given.items():
        with document.noting((*at, name)):
            typed[name] = _entry(name, value, sweep, document, at)
    if "model" in given and "model" not in typed:
        document.doubt(("model",))
    for group in ALTERNATIVES:
        if len(both := [name for name in group if typed.get(name) is not None]) > 1:
            document.note((*at, both[1]), f" and {both[0]} say the same thing in two ways. Keep one.")
    return typed


def _entry(name: str, value: Any, sweep: Sweep, document: Document, at: Location) -> Any:
    location, in_arm = (*at, name), at[0] == "arms" and len(at) == 2
    if name == "baseline" and in_arm:
        if not isinstance(value, dict | None):
            raise document.error(location, " should hold settings, such as {lr: 2e-4, rank: 16}.")
        return value and typed_section(value, sweep, document, location)
    if name == "options":
        return _options(value, document, location)
    if name not in Settings.model_fields:
        hint = key_hint(document, location, [*Settings.model_fields, *["baseline"] * in_arm])
        own = " Your trainer's own go under options." if sweep.trainer else ""
        raise document.error(location, f" is not a setting. {hint}".rstrip() + own)
    if not SettingRules(sweep.task).allows(name) and not document.doubts(("task",)):
        raise document.error(location, f" has no meaning for task: {sweep.task}.")
    convert = partial(_setting, name, document=document, at=at)
    return _distribution(value, convert, document, location) if isinstance(value, dict) else convert(value)


def _setting(name: str, value: Any, document: Document, at: Location) -> Any:
    if isinstance(value, list) and name not in ("targets", "betas"):
        raise document.error(
            (*at, name), " is a list. To try each value, write {choice: [...]} or {grid: [...]}."
        )
    if isinstance(value, str) and value.lower() in get_args(Settings.model_fields[name].annotation):
        value = value.lower()  # NF4, as papers spell it
    try:
        if isinstance(value, str) and name in _TABLES:
            return _TABLES[name].checked(value)
        typed = getattr(Settings.model_validate({name: value}), name)
    except ValueError as error:
        problem = problem_of(error.errors()[0]) if isinstance(error, ValidationError) else f": {error}"
        if ours := VALUE_HINTS.get((name, str(value).lower())):
            problem += f" Write {ours}."
        raise document.error((*at, name), problem) from None
    if type(typed) is int and re.fullmatch(r"[1-9]\d{0,2}\.000", str(value)):
        document.warn((*at, name), f" is {value}, which is {typed}. For {typed} thousand, write {typed}000.")
    return typed


def _distribution(
    written: dict[str, Any], convert: Callable[[Any], Any], document: Document, location: Location
) -> dict[str, list[Any]]:
    if location[2:3] == ("baseline",) and location[0] == "arms":
        raise document.error(location, " must be one value: a baseline is a single trial.")
    if len(written) != 1:
        raise document.error(location, f" should be a value, or one of {', '.join(KINDS)} with its values.")
    ((key, values),) = written.items()
    kind = next((kind for kind in KINDS if kind == key), None)
    if kind is None:
        raise document.error((*location, key), f" is not a distribution. {choice_hint(key, KINDS)}")
    if not isinstance(values, list):
        raise document.error(location, f": {kind} takes a list, such as {{{kind}: [1, 2]}}.")
    typed = list(map(convert, values))
    if kind in ("uniform", "loguniform") and any(isinstance(value, int) for value in typed):
        raise document.error(location, f" is a whole number, so it takes int or choice, not {kind}.")
    if kind == "int" and all(type(value) in (int, float) for value in typed):
        if not all(float(value).is_integer() for value in typed):
            raise document.error(location, ": int takes whole bounds. For fractions use uniform.")
        typed = [int(value) for value in typed]
    try:
        return Distribution(kind, tuple(typed)).as_written()
    except ValueError as error:
        raise document.error(location, f": {error}.") from error


def _options(given: Any, document: Document, at: Location) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise document.error(at, " should hold names and values, such as {d: 0.1}.")
    typed = {}
    for name, value in (given or {}).items():
        with document.noting((*at, name)):
            typed[name] = _named_option(name, value, document, (*at, name))
    return typed


def _named_option(name: str, value: Any, document: Document, location: Location) -> Any:
    if not re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII):
        raise document.error(location, " cannot name an option: use up to 64 letters, digits, _ and -.")
    if not isinstance(value, dict):
        return _option(value, document, location)
    # An option has no type to say that the bounds of [0, 1] stand for fractions.
    fraction = bool(value.keys() & {"uniform", "loguniform"})
    convert = partial(_option, document=document, at=location, fraction=fraction)
    return _distribution(value, convert, document, location)


def typed_template_options(data: Any, document: Document) -> Any:
    """The `data` section. Like `options`, its template's options have no declared types."""
    if not isinstance(data, dict) or not isinstance(given := data.get("template_options", 0), dict | None):
        return data
    at = ("data", "template_options")
    typed = {}
    for name, value in (given or {}).items():
        with document.noting((*at, name)):
            typed[name] = _option(value, document, (*at, name))
    return data | {"template_options": typed}


def _option(value: Any, document: Document, at: Location, fraction: bool = False) -> Any:
    """A number or a truth value if it looks like one and has no quotes, else text."""
    if isinstance(value, dict):
        raise document.error(at, " holds a mapping. Give each of its entries as an option of its own.")
    if isinstance(value, list):
        return tuple(_option(item, document, at) for item in value)
    if value is None or isinstance(value, Quoted):
        return None if value is None else str(value)
    if value.lower() in ("yes", "no", "on", "off"):
        raise document.error(at, f' is {value}. Write true or false for a switch, or "{value}" for the word.')
    if _WHOLE.fullmatch(value) and not fraction:
        return int(value)
    if _FRACTION.fullmatch(value) and math.isfinite(float(value)):
        return float(value)
    return {"true": True, "false": False}.get(value.lower(), value)
