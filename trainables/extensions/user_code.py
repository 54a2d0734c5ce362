"""The one loader of a user's `module:name`: a metric, method, optimizer, backend or trainer."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from trainables.errors import InputError, MissingFileError, suggestion
from trainables.extensions import passed


def check_name(name: str) -> str:
    module, _, attribute = name.partition(":")
    if not all(word.isidentifier() for word in f"{module}.{attribute}".split(".")) or module.endswith(".py"):
        raise ValueError(f"{name} is not module:function. For grade in own.py, write own:grade.")
    return name


@dataclass(frozen=True)
class UserFunction:
    """A loaded function. What goes wrong with it is told with its file and line."""

    name: str
    function: Callable[..., Any]
    file: str

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.place(error)}: {self.name} raised {describe(error)}.") from error

    def place(self, error: BaseException | None = None) -> str:
        """`file:line` of where the user's code met `error`, or else of the function's first line."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        start = f"{code.co_filename}:{code.co_firstlineno}" if code else self.file
        return (error and _last_line_in(error, self.file, code.co_filename if code else "")) or start

    def fault(self, problem: str) -> InputError:
        return InputError(f"{self.place()}: {self.name} {problem}")

    def check_signature(self, *parameters: str) -> None:
        try:
            inspect.signature(self.function).bind(*parameters)
        except TypeError as error:
            raise self.fault(f"must take ({', '.join(parameters)}): {error}.") from None
        except ValueError:  # written in C, with no signature to read
            pass


def load(name: str, folder: Path) -> UserFunction:
    """From `folder`, the sweep file's, or else from the environment. Raises `InputError`."""
    if passed.is_passed(name):
        return UserFunction(name, passed.load(name, folder), "Python")
    module_name, _, attribute = name.partition(":")
    path = folder.absolute().joinpath(*module_name.split("."))
    beside = module_file(folder.absolute(), module_name.split("."))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(_under(folder.absolute(), module_name) if beside else module_name)
    except (Exception, SystemExit) as error:
        if (
            not beside
            and isinstance(error, ModuleNotFoundError)
            and f"{module_name}.".startswith(f"{error.name}.")
        ):
            raise MissingFileError(
                f"{name} does not import: there is no {path.with_suffix('.py')}, "
                f"and {module_name} is not installed."
            ) from None
        place = _last_line_in(error, str(beside)) or beside or module_name
        raise InputError(f"{place}: {name} does not import ({describe(error)}).") from error
    file = getattr(module, "__file__", None) or module_name
    function: object = module
    for word in attribute.split("."):
        function = getattr(function, word, None)
    if not callable(function):
        known = [word for word, value in vars(module).items() if callable(value) and word[0] != "_"]
        raise InputError(
            f"{file}: {name} does not import (AttributeError: it has no function {attribute}). "
            + (suggestion(attribute, known[:30]) if known else "")
        )
    return UserFunction(name, function, file)


def module_file(root: Path, words: list[str]) -> Path | None:
    path = root.joinpath(*words)
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def source_file(module: str, folder: Path) -> Path | None:
    """Where `load` would find the module, without importing it."""
    words = module.split(".")
    if beside := module_file(folder.absolute(), words):
        return beside
    spec = None if _has_no_file(words[0]) else importlib.util.find_spec(words[0])
    places = spec and (spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else []))
    return next(filter(None, (module_file(Path(place).parent, words) for place in places or ())), None)


def is_only_here(name: str, folder: Path) -> bool:
    """Whether no other process can import it: it is in a script or a notebook, or was made in memory."""
    words = name.partition(":")[0].split(".")
    return _has_no_file(words[0]) and not module_file(folder.absolute(), words)


def _has_no_file(module: str) -> bool:
    return module == "__main__" or (
        module in sys.modules and not getattr(sys.modules[module], "__spec__", None)
    )


def describe(error: BaseException) -> str:
    message = error.msg if isinstance(error, SyntaxError) else str(error).strip().rstrip(".")
    return f"{type(error).__name__}: {message:.500}" if message else type(error).__name__


def _under(folder: Path, module: str) -> str:
    """In a package of its own, the user's metrics.py neither hides nor is hidden by another of that name."""
    package = f"_own_code_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(folder)]
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # for the files beside it that it imports
    return f"{package}.{module}"


def _last_line_in(error: BaseException, *files: str) -> str | None:
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{error.filename}:{error.lineno}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None
