"""The comparison as the parent run's description. Users write there too, and their words always stay."""

import hashlib
import html
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sweeps.summary.comparison import Comparison
from sweeps.tracking.experiment import artifact_text

_DESCRIPTION = "mlflow.note.content"
_OURS = "sweepwright.description"  # the length and hash of the part that we wrote
_ROOM = 8000  # characters in a tag; arms.json and the report have what does not fit
_GAP = "&emsp;"  # MLflow gives a table's cells no padding


def describe(client: Any, run_id: str, table: Comparison, links: Mapping[str, str]) -> None:
    """Replace what we wrote last. If the user has edited that, it is theirs, and ours goes above it."""
    from mlflow.entities import RunTag

    tags = client.get_run(run_id).data.tags
    text = tags.get(_DESCRIPTION, "")
    last = tags.get(_OURS) or _fingerprint(_as_released(client, run_id, tags))
    before, after = _around(text, last) or ("", text and f"\n\n{text}")
    linked = [" · ".join(f"[{_plain(name)}]({link})" for name, link in links.items()), ""] if links else []
    lines = _lines(table.headline, table.columns, table.rows, table.notes, _GAP, table.references)
    reasons = [line for reason in table.reasons for line in (_plain(reason), "")]
    ours = _fitted([*lines[:2], *linked, *reasons, *lines[2:]], _ROOM - len(before + after))
    if ours and _fingerprint(ours) != last:
        # In one batch, so that the two cannot disagree.
        written = {_DESCRIPTION: before + ours + after, _OURS: _fingerprint(ours)}
        client.log_batch(run_id, tags=[RunTag(*tag) for tag in written.items()])


def _fingerprint(text: str) -> str:
    return f"{len(text)}:{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _around(text: str, fingerprint: str) -> tuple[str, str] | None:
    """What stands before and after the part with that fingerprint."""
    length = int(fingerprint.partition(":")[0])
    for start in range(len(text) - length + 1 if length else 0):
        if _fingerprint(text[start : start + length]) == fingerprint:
            return text[:start], text[start + length :]
    return None


def _as_released(client: Any, run_id: str, tags: Mapping[str, str]) -> str:
    """The first release kept no fingerprint. What it logged with its description gives that text again."""
    if "verdict" not in tags or not (arms := artifact_text(client, run_id, "arms.json")):
        return ""
    report = (artifact_text(client, run_id, "report.html") or "").partition("</main>")[0]
    notes = [html.unescape(note) for note in re.findall("<li>(.*?)</li>", report)]
    table = json.loads(arms)
    return _fitted(_lines(tags["verdict"], table["columns"], table["data"], notes, gap=""), 7900)


def _lines(
    headline: str,
    columns: list[str],
    rows: list[list[str]],
    notes: list[str],
    gap: str,
    references: Sequence[list[str]] = (),
) -> list[str]:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(_plain(cell) + gap for cell in cells) + " |"

    def table(titles: list[str], *cells: list[str]) -> list[str]:
        return [line(titles), "|" + " --- |" * len(titles), *map(line, cells), ""]

    tables = [*(table(columns, *rows) if columns else ()), *(table(*references) if references else ())]
    return [f"**{_plain(headline)}**", "", *tables, *(f"- {_plain(note)}" for note in notes)]


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~!#]", lambda found: f"&#{ord(found[0])};", text)


def _fitted(lines: list[str], room: int) -> str:
    while lines and len("\n".join(lines)) > room:
        lines = lines[:-1]
    return "\n".join(lines)
