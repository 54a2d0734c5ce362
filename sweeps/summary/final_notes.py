"""The final run in words: which model is handed over, and why. And what the sweep has cost."""

from collections.abc import Iterator

from sweeps.folder.final_model import (
    awaits_final_run,
    compared_by,
    current_final,
    final_in_use,
    unmet_requirement,
)
from sweeps.folder.results import Final, FinalTrial, Results, Trial
from sweeps.folder.selection import recommended_trial
from sweeps.wording import duration, money, number
from trainables.scoring.metrics import on_split


def on_final_run(results: Results) -> Iterator[str]:
    """Yield a sentence on the final run, unless the sweep has none or is still searching."""
    choice, final = recommended_trial(results), current_final(results)
    if not results.has_final_run or not choice or (results.status != "finished" and not final):
        return
    keeps = f"export and predict take {choice.id}"
    if awaits_final_run(results):
        trial = final.trial if final else None
        at = f"is at step {trial.steps:,} of {trial.total_steps:,}" if trial and trial.total_steps else ""
        at = f"broke off: {final.error.rstrip('.')}" if final and final.error else at
        yield f"The final run {at or 'is still to come'}. Until it ends, {keeps}."
    elif not final:
        why = "is a prompt" if results.kind.is_prepared else "was trained by your own trainer"
        yield f"There is no final run, since {choice.id} {why}."
    elif final.status == "needless":
        yield f"No final run was needed: {keeps}, which has seen every training row."
    elif final.status == "failed" or not final.trial:
        yield f"The final run failed, so {keeps}: {(final.error or '').rstrip('.')}."
    else:
        yield _compared(results, final, final.trial, choice)


def _compared(results: Results, final: Final, trial: FinalTrial, choice: Trial) -> str:
    data = f"all {final.rows:,} training examples" if final.rows else "all the text"
    metric = unmet_requirement(results, trial) or compared_by(results, trial).metric
    ours, theirs = (number(one.metrics.get(metric)) for one in (trial, choice))
    on_eval = f"on the eval rows its {metric} is {ours}, against {theirs} for {choice.id}"
    if final_in_use(results):
        tested = on_split(metric, "test")
        score = f" It has {tested} {number(trial.metrics[tested])}." if tested in trial.metrics else ""
        return f"export and predict take {trial.id}, which was trained on {data}: {on_eval}.{score}"
    why = "it has made the chosen answers far less likely" if trial.ruined else on_eval
    return f"export and predict take {choice.id}, since {trial.id} did worse on {data}: {why}."


def on_price(results: Results) -> Iterator[str]:
    if results.price is not None:
        seconds = results.device_seconds + (results.final.device_seconds if results.final else 0.0)
        yield (
            f"The sweep has cost about {money(results.price * seconds / 3600)}: "
            f"{duration(seconds)} at {money(results.price)} an hour."
        )
