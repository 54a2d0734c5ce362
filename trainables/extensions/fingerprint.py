"""A fingerprint of the code behind a user's `module:name`. Taking it runs none of that code.

It covers the module, less the functions and classes that the name cannot reach, and the user's modules that
it imports. Comments and layout do not count.
"""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

from trainables.extensions import passed
from trainables.extensions.user_code import module_file, source_file

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_REACH_ANYTHING = {"globals", "locals", "vars", "eval", "exec", "modules", "__subclasses__"}
_INSTALLED = {"site-packages", "dist-packages"}


def fingerprint(name: str, folder: Path) -> str | None:
    """None if the module has no source file. `folder` is the sweep file's."""
    if passed.is_passed(name):
        return passed.fingerprint(name, folder)
    module, _, attribute = name.partition(":")
    if (file := source_file(module, folder)) is None:
        return None
    root = file.parents[module.count(".") + (file.name == "__init__.py")]
    # Of an installed library only the one file counts, or all that it imports would.
    roots = [] if _INSTALLED & set(root.parts) else [folder.absolute(), root]
    digest, queue = hashlib.sha256(), [file]
    for path in queue:
        try:
            tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError):  # importing it will say so
            digest.update(path.read_bytes())
            continue
        if path == file:
            tree.body = _reachable(tree.body, attribute.partition(".")[0])
        digest.update(ast.unparse(tree).encode(errors="backslashreplace") + b"\0")
        queue += [found for found in dict.fromkeys(_imported(tree, path, roots)) if found not in queue]
    return digest.hexdigest()[:24]


def _reachable(body: list[ast.stmt], entry: str) -> list[ast.stmt]:
    """So that editing a metric does not change the method that shares its file."""
    words, kept = {entry}, set[ast.stmt]()

    def is_needed(statement: ast.stmt) -> bool:
        # A decorator may put a function in a table.
        return (
            not isinstance(statement, _DEFINITIONS)
            or bool(statement.decorator_list)
            or statement.name in words
        )

    while found := [statement for statement in body if statement not in kept and is_needed(statement)]:
        kept.update(found)
        for node in (node for statement in found for node in ast.walk(statement)):
            # Names, attributes and strings alike: too many words only make the fingerprint stricter.
            words.update(value for _, value in ast.iter_fields(node) if isinstance(value, str))
    return [statement for statement in body if statement in kept or words & _REACH_ANYTHING]


def _imported(tree: ast.Module, path: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree) if roots else ():
        if isinstance(node, ast.Import):
            names, places = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            places = list(path.parents[node.level - 1 : node.level]) if node.level else roots
        else:
            continue
        for words in (name.split(".") for name in names):
            if words[0] not in ("sweeps", "trainables", "search_spaces"):  # ours, in a checkout
                packages = (words[:count] for count in range(1, len(words) + 1))
                yield from filter(None, (module_file(place, part) for part in packages for place in places))
