"""The built-in sweep files."""

from pathlib import Path

from trainables.errors import InputError, suggestion

FOLDER = Path(__file__).parents[1] / "recipes"


def recipes() -> dict[str, str]:
    """Each recipe's name and summary, which is the comment on its first line."""
    files = sorted(FOLDER.glob("*.yaml"))
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for path in files}


def recipe_path(name: str) -> Path:
    if name not in recipes():
        raise InputError(f"There is no recipe {name}. {suggestion(name, recipes())}")
    return FOLDER / f"{name}.yaml"
