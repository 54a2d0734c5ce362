"""What happened to a split's rows, in sentences."""

from dataclasses import dataclass

from trainables.data.finetune.store import NO_ROOM, SplitFacts


@dataclass
class Tally:
    """One tokenizer's counts for the rows of a split that were stored."""

    rows: int = 0
    longest: int = 0
    cut: int = 0
    no_room: int = 0
    without_tools: int = 0


def split_notes(split: str, facts: SplitFacts, tally: Tally, max_length: int) -> list[str]:
    def rows(count: int) -> str:
        return f"{count:,} {split} row" + "s" * (count != 1)

    notes = [f"Dropped {rows(count)}: {reason}." for reason, count in facts.dropped.items()]
    if tally.no_room:
        notes.append(f"Dropped {rows(tally.no_room)}, unless loss_on is all: {NO_ROOM} ({max_length}).")
    if tally.cut:
        notes.append(
            f"Cut {rows(tally.cut)} at max_length ({max_length}); the longest has {tally.longest:,} tokens."
        )
    if tally.without_tools:
        notes.append(f"Left the tool list out of {rows(tally.without_tools)}, to make room for the answer.")
    for other, prompts in facts.same_prompts.items():
        if prompts:
            notes.append(
                f"Overlap: {other} has the prompt of {rows(prompts)} (out of {tally.rows:,}), and the same "
                f"answer for {facts.same_rows[other]:,}. Scores on {split} may look better than they are."
            )
    return notes
