"""Whether a data file holds preferences, and the arms that then suit it."""

from contextlib import suppress
from pathlib import Path

from sweeps.drafting.draft import Draft
from trainables.data.finetune.bad_answers import BadAnswers, Ranking
from trainables.data.finetune.marks import mark_in
from trainables.data.finetune.preferences import pair_in
from trainables.data.finetune.shapes import Cells, Plain, Sample, Unusable, check_answered, recognise
from trainables.data.preference.shapes import PROMPT, Judged, PreferenceReader
from trainables.data.readers.reading import BrokenRow, Row
from trainables.data.spec import DataSpec
from trainables.errors import InputError
from trainables.losses import PREFERENCE_LOSSES


def holds_preferences(rows: list[Row], spec: DataSpec) -> bool:
    """Say whether the rows are pairs, or answers of which some are marked bad. Ask if that is not clear."""
    if spec.rejected is not None or (spec.completion is None and pair_in(rows[0])):
        return True
    if spec.good is not None or not (shape := recognise(rows[0], spec)):
        return False
    bad_answers, name = BadAnswers(spec), Path(str(spec.train)).name
    for row in rows:
        with suppress(BrokenRow, Unusable):
            check_answered(sample := shape.sample(cells := Cells(row), spec))
            bad_answers.check(cells, sample, shape.name)
    for suspect in bad_answers.suspects()[:1]:
        mark = None if isinstance(suspect, Ranking) else suspect.name
        if suspect.is_certain and mark_in(rows[0], spec) == mark:
            return True
        raise InputError(f"{name}: {suspect.question()}")
    bad_answers.refuse_doubts(name)
    return False


def read_preferences(path: Path, rows: list[Row], spec: DataSpec) -> list[Judged]:
    """Those that are usable. Tokenizing counts the others, or names them by their line."""
    reader, found, problem = PreferenceReader(spec), [], ""
    reader.begin(str(path), rows[0])
    for row in rows:
        try:
            found.append(reader.read(Cells(row)))
        except (BrokenRow, Unusable) as error:
            problem = problem or str(error)
    if not found:
        raise InputError(f"{path} has no usable rows: {problem.rstrip('.')}.")
    return found


def answers_of(found: list[Judged]) -> list[Sample]:
    return [sample for judged in found for sample in judged if sample]


def has_own_prompt(row: Row, sample: Sample) -> bool:
    """As text in a field. The common start of two texts is a transcript, and wants no chat template."""
    return isinstance(sample, Plain) and bool(Cells(row).optional(*PROMPT))


def write_arms(draft: Draft, found: list[Judged]) -> None:
    is_paired = all(map(all, found))
    for name, loss in PREFERENCE_LOSSES.items():
        if (is_paired or not loss.needs_pairs) and not loss.is_variant:
            draft.set(f"arms.{name}", {"loss": name})
    draft.comments["arms"] = "each with LoRA; what is left out, such as lr and beta, is searched"
    kind = "pairs of a chosen and a rejected answer" if is_paired else "answers with a true or false label"
    draft.assume(f"The rows are {kind}, so the task is preference, unless you give task=finetune.", "task")
    draft.assume("Arms are ranked by preference_accuracy.", "search.objective")
