"""What to say of a name that a sweep file does not have.

A name that merely looks alike may mean something else, as `dropout` does beside `lora_dropout`. So only a
slip of the keyboard is guessed at.
"""

from collections.abc import Iterable, Iterator
from functools import cache

from sweeps.config.document import Document, Location
from sweeps.config.sweep import Resources, Search, Sweep, Tracking
from sweeps.interop import key_hints
from sweeps.interop.keys import Hint
from trainables.data.spec import DataSpec
from trainables.fields import Checked
from trainables.settings import Settings

_SECTIONS: dict[str, type[Checked]] = {
    "search": Search,
    "resources": Resources,
    "tracking": Tracking,
    "data": DataSpec,
}
# Our keys by their last part. Of those that several sections have, the setting counts.
_OURS = {name: f"{section}.{name}" for section, model in _SECTIONS.items() for name in model.model_fields} | {
    name: name for name in [*Sweep.model_fields, *Settings.model_fields]
}
_LENGTHS = range(3, 65)  # in a shorter name, one letter is no slip


@cache
def _shortened(name: str) -> frozenset[str]:
    return frozenset([name, *(name[:n] + name[n + 1 :] for n in range(len(name)))])


def _slips(name: str, known: Iterable[str]) -> Iterator[str]:
    """Yield the known names from which `name` differs by one added, missing, mistyped or moved letter."""
    if len(name) in _LENGTHS:
        yield from (other for other in known if not _shortened(name).isdisjoint(_shortened(other)))


def _plain(name: str) -> str:
    return name.lower().strip("- ").replace("-", "_").replace(" ", "_")


def choice_hint(name: str, known: Iterable[str]) -> str:
    meant = next(_slips(_plain(name), known), None)
    return f"Did you mean {meant}?" if meant else f"Choose from: {', '.join(known)}."


def key_hint(document: Document, location: Location, known: list[str]) -> str:
    """Say what to write for a key that is not among those `known` in its place.

    The key that was meant is marked as doubtful, so that its absence is not reported as a second mistake.
    """
    theirs = key_hints()
    name, names = _plain(str(location[-1])), [*known, *theirs, *_OURS]
    meant = name if name in names else next(_slips(name, names), None)
    if meant is None:
        return document.once(f"Choose from: {', '.join(known)}.")
    if meant in known:
        document.doubt((*location[:-1], meant))
        return f"Did you mean {meant}?"
    ours, remark = theirs.get(meant) or Hint(_OURS[meant])
    key, _, value = ours.partition(": ")
    document.doubt(tuple(key.split(".")))
    if not ours:
        return f"Sweepwright has no equivalent. {remark}".rstrip()
    sentences = []
    if value:
        sentences.append(f"Write {ours}.")
    elif key.split(".")[-1] != name:
        sentences.append(f"Sweepwright calls it {ours}.")
    # A dotted key that was just named already shows where it belongs.
    if key not in known and ("." not in key or not sentences):
        sentences.append(f"Put it {_place(key)}.")
    return " ".join([*sentences, remark]).rstrip()


def _place(key: str) -> str:
    if section := key.rpartition(".")[0]:
        return f"under {section}"
    return "at the top level" if key in Sweep.model_fields else "under train or an arm"
