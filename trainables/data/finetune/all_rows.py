"""Add the rows that a sweep left unused to the train split, for `finish`. Held-out rows stay the same."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trainables.data.finetune.copies import Digests
from trainables.data.finetune.splits import Content, Split, copies_of, grouped_with
from trainables.data.readers.reading import Row


@dataclass(kw_only=True)
class _Joined(Split[Content]):
    more: Split[Content]

    @property
    def groups(self) -> Digests:
        return np.append(super().groups, self.more.groups)

    def batches(self) -> Iterator[list[tuple[str, Row, Content]]]:
        yield from super().batches()
        yield from self.more.batches()


def with_all_rows(splits: dict[str, Split[Content]], *, with_eval: bool) -> dict[str, Split[Content]]:
    """Return the splits with no limit on train, which with `with_eval` also gets the eval rows.

    A row is not added if it is a copy of a row that stays held out, or in the same group as one.
    """
    train, held_out = splits["train"], ("test",) if with_eval else ("eval", "test")
    barred = [(splits[name].spool, splits[name].pool) for name in held_out if name in splits]

    def free(split: Split[Content]) -> NDArray[np.bool_]:
        chosen = np.zeros_like(split.chosen)
        chosen[split.pool] = True
        for rows in barred:
            chosen &= ~(copies_of(split.spool, *rows) | grouped_with(split.spool, *rows))
        return chosen

    whole = replace(train, chosen=train.chosen | free(train))
    if with_eval:
        more = replace(splits["eval"], chosen=free(splits["eval"]))
        whole = _Joined(whole.spool, whole.chosen, whole.pool, whole.dropped, more=more)
    return splits | {"train": whole}
