"""Catch preference data that was given for supervised fine-tuning, which would learn the bad answers too."""

import re

from trainables.data.finetune.conversations import as_turns, is_answer
from trainables.data.finetune.shapes import Cells, Plain, Sample, Unusable, recognise
from trainables.data.readers.reading import Row
from trainables.data.spec import DataSpec
from trainables.data.templates import find_field
from trainables.errors import InputError

_NEGATIVE = re.compile(r"\W*(false|no|0)\W*", re.IGNORECASE)


def refuse_pairs(location: str, row: Row, spec: DataSpec) -> None:
    """Raise `InputError` for a row with a chosen and a rejected answer.

    It passes if `data.completion` is set, or if it also holds an answer or a whole conversation for this use.
    """
    if spec.completion is not None or not (find_field("chosen", row) and find_field("rejected", row)):
        return
    cells = Cells(row)
    turns = as_turns(cells.optional("messages", "conversations", "conversation", "chat"))
    if not (is_answer(cells.turns(turns)[-1]) if turns else recognise(row, spec)):
        raise InputError(
            f"{location}: this is preference data, with a chosen and a rejected answer, as for DPO. "
            "Set task: preference. To fine-tune on the chosen answers alone, put each at the end of "
            'its conversation or, if they are text, set data.prompt and data.completion: "{chosen}".'
        )


def drop_if_labelled_bad(cells: Cells, sample: Sample, shape: str) -> None:
    """Raise `Unusable` if the row marks its answer as bad, by LLaMA-Factory's `kto_tag` or TRL's `label`."""
    answer = sample.completion if isinstance(sample, Plain) else sample.turns[-1]["content"]
    # Beside the answer "No", a false label is the class of a yes-or-no task.
    judges = shape in ("conversation", "prompt and completion") and not _NEGATIVE.fullmatch(answer)
    for name in ("kto_tag", "label") if judges else ("kto_tag",):
        if shape != "templates" and str(cells.row.get(name)).lower() == "false":
            raise Unusable(f"preference data, as for KTO, whose {name} is false")
