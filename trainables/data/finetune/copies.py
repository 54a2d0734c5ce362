"""Find the rows that must stay in one split, so that training data does not leak into the held-out scores.

These are copies, near-copies, and the rows of one `data.group`.
"""

import hashlib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainables.data.finetune.conversations import Turn, is_answer
from trainables.data.finetune.shapes import Plain, Sample
from trainables.data.readers.reading import Row
from trainables.data.templates import as_text, find_field

Digests = NDArray[np.uint64]
NO_GROUP = bytes(8)
# A prompt with this share of the rows and this many answers is a standing request, such as "Write a poem".
_STANDING_SHARE, _STANDING_ANSWERS = 0.05, 5
_NUMBERS = re.compile(r"[-\d](?:(?<=\d)|\d)(?:[\W_]*\d)*")  # a class at the start is searched for quickly
_NUMBER_PARTS = re.compile(r"\d+|\S")


class _WithoutMarks(dict[int, int | None]):
    """For `str.translate`: it deletes spaces, invisible characters and punctuation."""

    def __missing__(self, code: int) -> int | None:
        kind = unicodedata.category(chr(code))
        self[code] = None if kind[0] in "PZ" or kind in ("Cc", "Cf") else code
        return self[code]


_WITHOUT_MARKS = _WithoutMarks()
_ASCII_MARKS = bytes(code for code in range(128) if _WITHOUT_MARKS[code] is None)


def digest(content: object) -> bytes:
    """Hash a sample or a prompt to eight bytes."""
    return hashlib.blake2b(ascii(content).encode(), digest_size=8).digest()


def prompt_of(sample: Sample) -> str | list[Turn]:
    """Return all that comes before a sample's first answer."""
    if isinstance(sample, Plain):
        return sample.prompt
    return sample.turns[: next(n for n, turn in enumerate(sample.turns) if is_answer(turn))]


def near_digest(content: str | Sequence[Turn]) -> bytes:
    """Hash text ignoring case, spacing and punctuation, except within numbers: 1.5 is not 15."""
    text = content if isinstance(content, str) else "\nturn\n".join(map(_said, content))
    text = unicodedata.normalize("NFKC", text).casefold()
    numbers = [_NUMBER_PARTS.findall(run) for run in _NUMBERS.findall(text)]
    # Bytes are translated several times as fast.
    bare = (
        text.encode().translate(None, _ASCII_MARKS).decode()
        if text.isascii()
        else text.translate(_WITHOUT_MARKS)
    )
    return digest((bare, numbers))


def _said(turn: Turn) -> str:
    return f"{turn['content']}{turn.get('tool_calls') or ''}"


def near_digests(sample: Sample) -> tuple[bytes, bytes]:
    """Return the `near_digest` of a sample's prompt and of the rest. With no prompt, both are the rest's."""
    prompt = prompt_of(sample)
    rest = sample.completion if isinstance(sample, Plain) else sample.turns[len(prompt) :]
    answer = near_digest(rest)
    return near_digest(prompt) if prompt else answer, answer


def copy_keys(prompts: Sequence[Digests], answers: Sequence[Digests]) -> list[Digests]:
    """Give each row of each source a key that its copies share. The train source must come first.

    The key is the prompt's digest. For a standing request, such as "Write a poem", the answer counts too.
    """
    known, rows = np.unique(prompts[0], return_counts=True)
    common = known[rows > _STANDING_SHARE * len(prompts[0])]
    standing = [one for one in common if len(np.unique(answers[0][prompts[0] == one])) >= _STANDING_ANSWERS]
    return [
        np.where(np.isin(asked, np.array(standing, np.uint64)), asked ^ said, asked)
        for asked, said in zip(prompts, answers, strict=True)
    ]


def families(keys: Digests, groups: Digests) -> NDArray[np.integer]:
    """Number the rows so that those linked by any chain of copies and groups share a number."""
    if not groups.any():
        return keys
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    _, by_key = np.unique(keys, return_inverse=True)
    _, by_group = np.unique(np.where(groups != 0, groups, keys), return_inverse=True)
    rows = len(keys)
    links = coo_array((np.ones(rows), (by_key, rows + by_group)), shape=(2 * rows, 2 * rows))
    linked: NDArray[np.integer] = connected_components(links, directed=False)[1][by_key]
    # A "thank you" from every customer links them all. Then the groups decide, and such rows are not scored.
    return by_group if np.bincount(linked).max() > rows / 2 else linked


def group_of(row: Row, name: str | None) -> bytes:
    found = name and find_field(name, row)
    value = row[found] if found else None
    # A spreadsheet writes the id 7 as 7.0 once its column has a gap.
    text = as_text(value).strip().casefold().removesuffix(".0")
    return digest(text) if text else NO_GROUP
