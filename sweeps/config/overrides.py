"""`key=value` on the command line, laid over a sweep file."""

import glob
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sweeps.config.document import Document, Location, parse
from trainables.errors import InputError, suggestion
from trainables.settings import OPTION

Overrides = Sequence[str] | Mapping[str, Any]

# Only one of each group can hold, so a later layer's choice displaces an earlier layer's.
ALTERNATIVES = (
    ("steps", "epochs", "tokens", "flops"),
    ("alpha", "alpha_ratio"),
    ("micro_batch_size", "micro_batch_tokens"),
)
_NOTHING = ("", "null")
_TEMPLATES = {("data", "prompt"), ("data", "completion"), ("data", "system")}
_PATHS = {
    ("data", "train"),
    ("data", "eval"),
    ("data", "test"),
    ("data", "tokenizer"),
    ("search", "start_from"),
}


def as_strings(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)

    def written(key: str, value: Any) -> str:
        is_text = isinstance(value, str | Path) and tuple(key.split(".")) not in _TEMPLATES
        is_text &= f".{OPTION}" not in key and ".template_options." not in key
        return str(value) if is_text else json.dumps(value, default=str, ensure_ascii=False)

    return [f"{key}={written(key, value)}" for key, value in overrides.items()]


def displaced_by(names: Iterable[str]) -> set[str]:
    return {
        other for name in names for group in ALTERNATIVES if name in group for other in group if other != name
    }


def apply_override(document: Document, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"{override!r} is not an override. Write key=value, such as train.steps=20.")
    location: Location = tuple(key.split("."))
    origin = "command line"
    for known in [known for known in document.origins if known[: len(location)] == location]:
        del document.origins[known]
    document.origins[location] = origin
    *parents, name = key.split(".")
    arms = document.tree.get("arms")
    if parents[:1] == ["arms"] and isinstance(arms, dict):
        arm = key.split(".")[1]
        if arm not in arms and (len(parents) > 1 or text in _NOTHING):
            raise InputError(f"{origin}: there is no arm {arm}. {suggestion(arm, arms)}")
        if len(parents) == 1 and text in _NOTHING:
            del arms[arm]
            return
    section = document.tree
    for depth, parent in enumerate(parents, 1):
        document.origins.setdefault(location[:depth], origin)
        if section.get(parent) is None:
            section[parent] = {}
        if not isinstance(section[parent], dict):
            raise document.error(
                location, f" cannot be set: {'.'.join(parents[:depth])} has no keys under it."
            )
        section = section[parent]
    for other in displaced_by([name] if f".{OPTION}" not in key and text not in _NOTHING else []):
        section.pop(other, None)
    section[name] = _value(text, document, location, origin)


def _value(text: str, document: Document, location: Location, origin: str) -> Any:
    if text in _NOTHING:
        return None
    # A template is full of braces and colons, so it is read as YAML only when it is quoted.
    if text.startswith(("'", '"') if location in _TEMPLATES else ("'", '"', "{", "[")):
        return parse(text, document, location, origin)
    # A path typed in a shell is meant from there, not from the sweep file's folder.
    if location in _PATHS or (location[-1] == "model" and location[-2:-1] != ("options",)):
        path = Path(text).expanduser()
        if path.exists() or next(glob.iglob(str(path), recursive=True), None):  # noqa: PTH207
            return str(path.absolute())
    return text
