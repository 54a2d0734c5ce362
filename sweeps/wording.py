"""Numbers, settings and lists as people read them."""

from collections.abc import Iterable

MISSING = "-"


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return MISSING
    if 10**digits <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def setting(value: object) -> str:
    """A setting's value, in a spelling that a sweep file accepts."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(setting, value))}]"
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    if isinstance(value, float):
        return f"{float(f'{value:.3g}'):g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def named_setting(name: str, value: object) -> str:
    """For a line or a cell, which has no room for the whole of a system prompt."""
    if name == "system" and isinstance(value, str):
        text = " ".join(value.split())
        shown = text if len(text) <= 41 else f"{text[:24]}…{text[-16:]}"
        return f'{name}="{shown}"'
    return f"{name}={setting(value)}"


def memory(mebibytes: float | None) -> str:
    if mebibytes is None:
        return MISSING
    return f"{mebibytes / 1024:.2f} GiB" if mebibytes >= 999.5 else f"{mebibytes:.3g} MiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 120:
        return f"{seconds:.{3 if seconds >= 1 else 2}g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def money(amount: float) -> str:
    """In the currency of `resources.price`, whichever that is."""
    return f"{amount:,.2f}"


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if abs(share) >= 0.1 else f"{100 * share:.2g}%"


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
