"""The table of a seam: every implementation of one interface, by name."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, Protocol, TypeVar

from trainables.extensions.user_code import check_name


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Entry = TypeVar("Entry", bound=_Named)


class Table(Mapping[str, Entry]):
    """Holds each named instance of `interface` that a file of `package` makes, so a new file is a new entry.

    Entries that are only data can be the rows of a tuple.

    Checking a sweep file reads the tables, so those files import heavy libraries only inside functions.
    With `own`, a `module:name` is looked up too: that makes the entry which stands for the user's function.
    Entries are in the order of their files, after those named `first`.
    """

    def __init__(
        self,
        package: str,
        interface: Callable[..., Entry],
        noun: str,
        own: Callable[[str], Entry] | None = None,
        first: tuple[str, ...] = (),
    ) -> None:
        self._package, self._noun, self._own = package, noun, own
        self._first = first
        self._interface: Any = interface

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for file in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            made = vars(importlib.import_module(f"{self._package}.{file.name}")).values()
            for entry in chain.from_iterable(one if isinstance(one, tuple) else [one] for one in made):
                if isinstance(entry, self._interface) and entries.setdefault(entry.name, entry) is not entry:
                    raise ValueError(f"{self._package} defines {entry.name} twice.")
        return {name: entries[name] for name in self._first} | entries

    def __getitem__(self, name: str) -> Entry:
        return self._own(name) if self._own and ":" in name else self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def checked(self, name: str) -> str:
        """The name as the table spells it (papers write LoRA), or a `ValueError` for the user."""
        if self._own and ":" in name:
            return check_name(name)
        if name.lower() not in self:
            choices = ", ".join(map(repr, self)) + (" or your own module:function" if self._own else "")
            raise ValueError(f"{name} is not {self._noun}; it should be {choices}.")
        return name.lower()
