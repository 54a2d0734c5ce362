"""What can be told before training about how much a sweep's verdict will be able to say."""

from pathlib import Path

from sweeps.config.sweep import Sweep
from sweeps.folder.manifest import SweepManifest
from sweeps.verdict.caveats import FEWEST_ROWS
from sweeps.wording import counted
from trainables.data.examples import HeldOut
from trainables.data.finetune.splits import sources_of
from trainables.data.finetune.store import Dataset
from trainables.scoring.metrics import COSTS

_FEW_ROWS = 10


def too_few(manifest: SweepManifest) -> list[str]:
    """Notes on seeds or rows that cannot tell the arms apart."""
    sweep, notes = manifest.sweep, []
    if len(sweep.arms) < 2:
        return []
    if (seeds := sweep.search.most_seeds) < 3:
        outcome = "only a very large difference can name a winner" if seeds == 2 else "no winner can be named"
        key = "max_seeds" if sweep.search.seeds == "auto" else "seeds"
        notes.append(f"search.{key} is {seeds}, too few: {outcome}. Set it to 3 or more.")
    if manifest.data.dirs and sweep.search.objective[0] not in COSTS:
        split: HeldOut = "test" if manifest.data.has_test and seeds else "eval"
        data = manifest.open_data(next(iter(manifest.data.dirs)), Path())
        longest = max(sweep.values_of("max_length"))
        rows = data.count(split) if isinstance(data, Dataset) else len(data.scoring(split, longest))
        if rows < _FEW_ROWS:
            outcome = "no winner can be named" if rows < FEWEST_ROWS else "only a large difference will show"
            count = counted(rows, f"{split} row")
            notes.append(f"The verdict has {count}, too few: {outcome}. Give data.{split} more rows.")
    return notes


def trainers_overlap(sweep: Sweep) -> list[str]:
    """A trainer reads its own rows, so only a source that is named twice can be seen."""
    if sweep.data is None:
        return []
    return [
        split
        for split, source in sources_of(sweep.data).items()
        if split != "train" and source == sweep.data.train
    ]


def overlap_warnings(trained_on: list[str]) -> list[str]:
    return [
        f"Every {split} row is in the train split too, so scores on it measure memory and name no winner. "
        f"Give data.{split} rows of its own, or a share such as 0.1."
        for split in trained_on
    ]
