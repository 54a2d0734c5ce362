"""The rows of a source that is made of parts: each part's slice or sample, through its mapping."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from trainables.data.readers.mapping import mapped
from trainables.data.readers.reading import BrokenRow, Reading, Rows, listed
from trainables.data.spec import HubSource, Mix, Part, RowMapping
from trainables.data.templates import find_field
from trainables.errors import InputError

Read = Callable[[str | HubSource, Reading], Rows]


def mixed_rows(mix: Mix, read: Read, reading: Reading) -> Rows:
    """Yield each part's rows in turn. `read` gives all the rows of a plain source."""
    expects, names = reading.expects, [part.name for part in mix.root]
    for number, part in enumerate(mix.root, 1):
        reading.expects = part.mapping.fits if part.mapping and part.mapping.fields else expects
        rows = _chosen(part, read, reading)
        for location, row in _mapped_rows(rows, part.mapping, reading) if part.mapping else rows:
            # A shape is chosen whenever the file in the location changes, so each part needs its own.
            yield f"part {number}, {location}" if names.count(part.name) > 1 else location, row
    reading.expects = expects


def _chosen(part: Part, read: Read, reading: Reading) -> Rows:
    rows = read(part.source, reading)
    if part.rows is None and part.sample is None:
        yield from rows
        return
    total = sum(1 for _ in read(part.source, replace(reading, notes=[])))
    span = part.span(total)
    count = round(part.sample * len(span)) if isinstance(part.sample, float) else part.sample or len(span)
    if not span or not count:
        raise InputError(f"{part.name} has {total:,} rows, and {part} leaves none. Take more of them.")
    if count != total:
        reading.note(f"Read {count:,} rows, where the whole has {total:,}: {part}.")
    # A sample that is larger than the part repeats all its rows alike, as far as that goes.
    times, more = divmod(count, len(span))
    once_more = Counter(random.Random(0).sample(range(len(span)), more))
    for number, (location, row) in enumerate(islice(rows, span.start, span.stop)):
        for _ in range(times + once_more[number]):
            yield location, row


def _mapped_rows(rows: Rows, mapping: RowMapping, reading: Reading) -> Rows:
    columns, unused = mapping.columns, dict[str, None]()
    for location, row in rows:
        try:
            made = mapped(row, mapping)
        except BrokenRow as problem:
            reading.broken(location, problem)
            continue
        if mapping.fields:
            used = {find_field(name, row) for name in columns}
            unused |= dict.fromkeys(name for name in row if name not in used and row[name] is not None)
        yield location, made
    if unused:
        reading.note(f"The mapping does not name these fields, so they are not trained on: {listed(unused)}.")
