"""The judge's work in words."""

from collections.abc import Iterator

from sweeps.folder.results import Results
from sweeps.folder.selection import evidence_for, mean_of, ranked_arms
from sweeps.summary.figures import judged_metric
from sweeps.wording import listed
from trainables.scoring.judge import AGREEMENT, CHARACTERS
from trainables.scoring.metrics import on_split

_LEAST_AGREEMENT = 0.6  # a coin gives a half


def not_yet_judged(results: Results) -> str:
    """Return the headline's opening, and a space, if the judge should decide and has not."""
    if not results.decide_by or results.ranked_by == results.decide_by:
        return ""
    return f"The judge has not ruled, so this is by {judged_metric(results)} alone. "


def judge_cautions(results: Results) -> Iterator[str]:
    if not (judge := results.judge):
        return
    if judge.error:
        yield (
            f"The judge left {judge.unjudged:,} of {judge.rows:,} {judge.split} rows unjudged, for every arm "
            f"alike, because calls failed: {judge.error.rstrip('.')}. "
            "The same command makes only those calls again."
        )
    agreement = _by_arm(results, on_split(AGREEMENT, judge.split))
    if low := [arm for arm, share in agreement.items() if share < _LEAST_AGREEMENT]:
        yield (
            f"For {listed(low)}, the judge often changes its mind when the answers change places. That pulls "
            "the win rate towards 0.5. Try a stronger judge, or sharper criteria."
        )


def on_the_judge(results: Results) -> Iterator[str]:
    judge = results.judge
    if not judge or judge.rival_characters is None:
        return
    rival = f"the answers of {judge.against}" if judge.against else "the rows' references"
    agreement, lengths = (_by_arm(results, on_split(name, judge.split)) for name in (AGREEMENT, CHARACTERS))
    yield (
        f"{judge.metric} is the win rate against {rival}, by {judge.model}: 0.5 is as good. "
        f"Its two orders agree for {listed(f'{arm} on {share:.0%}' for arm, share in agreement.items())} "
        f"of the rows. Judges tend to like long answers. Mean characters: "
        f"{', '.join(f'{arm} {length:,.0f}' for arm, length in lengths.items())}, "
        f"against {judge.rival_characters:,.0f}."
    )


def _by_arm(results: Results, metric: str) -> dict[str, float]:
    means = {arm: mean_of(evidence_for(results, arm), metric) for arm in ranked_arms(results)}
    return {arm: mean for arm, mean in means.items() if mean is not None}
