"""`sweepwright init` and `sweepwright recipes`, with `sweeps.init` and `sweeps.list_recipes`."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from sweeps.config.overrides import Overrides, as_strings
from sweeps.config.sweep_file import recipe_path, recipes
from trainables.errors import InputError


def list_recipes() -> dict[str, str]:
    """Each built-in sweep file's name and summary."""
    return recipes()


def init(
    source: str | Path,
    overrides: Overrides = (),
    *,
    model: str | Path | None = None,
    inputs: str | Sequence[str] = (),
    answer: str | None = None,
    ignore: str | Sequence[str] = (),
    to: str | Path = ".",
    quiet: bool = False,
) -> list[Path]:
    """Write `sweep.yaml` into the folder `to`, or copy a recipe there. Returns the paths; overwrites nothing.

    `source` is a data file, an Axolotl, LLaMA-Factory or TRL config, or a recipe's name. `inputs`, `answer`
    and `ignore` name a table's columns, where their roles cannot be told. What was assumed is printed.
    """
    path, folder = Path(source).expanduser(), Path(to).expanduser()
    if not (above := next(one for one in [folder, *folder.absolute().parents] if one.exists())).is_dir():
        raise InputError(f"--to {to}: {above} is a file.")
    flags: dict[str, Sequence[str | Path | None]] = {
        "model": [model],
        "input": [inputs] if isinstance(inputs, str) else inputs,
        "answer": [answer],
        "ignore": [ignore] if isinstance(ignore, str) else ignore,
    }
    said = [f"{key}={value}" for key, values in flags.items() for value in values if value]
    said += as_strings(overrides)
    if str(source) in recipes() or not (path.suffix or path.exists()):
        recipe = recipe_path(str(source))
        if said:
            raise InputError(f"A recipe is copied as it is. Give {said[0]} to run, or edit the copy.")
        return _copy(recipe, folder)
    if not path.is_file():
        problem = "is a folder. Give one of its files" if path.is_dir() else "does not exist"
        raise InputError(f"{source} {problem}.")
    return [_write(path, said, folder, quiet)]


def _write(source: Path, said: list[str], folder: Path, quiet: bool) -> Path:
    from sweeps.drafting.draft import Request
    from sweeps.drafting.sources import draft_for
    from sweeps.terminal.console import Terminal

    terminal, request = Terminal(quiet=quiet), Request.of(said)
    with terminal.working(f"Reading {source.name}"):
        draft = draft_for(source, request)
    path, content = folder / "sweep.yaml", draft.text(folder).encode()
    _refuse_other(path, content)
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    for line in [*draft.notes, *draft.footer]:
        terminal.prose(line)
    return path


def _refuse_other(path: Path, content: bytes) -> None:
    if path.exists() and (not path.is_file() or path.read_bytes() != content):
        raise InputError(f"{path} already exists. Move it away, or choose another folder with --to.")


def _copy(recipe: Path, folder: Path) -> list[Path]:
    """With the shipped data that it names."""
    named = set(re.findall(r"[\w-]+\.csv", recipe.read_text(encoding="utf-8")))
    files = [recipe, *(recipe.parent / file for file in sorted(named) if (recipe.parent / file).exists())]
    for file in files:
        _refuse_other(folder / file.name, file.read_bytes())
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copyfile(file, folder / file.name)) for file in files]
