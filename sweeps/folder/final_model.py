"""Which model a sweep hands over: that of its final run, or its own best trial's.

Under `search.final_run` the choice is trained again on all the rows, in a folder like that of `finish` within
the sweep's. `Results.final` says how that went. Whether it still applies is never stored: it is worked out
here from the present choice, so a sweep that has grown cannot hand over a stale model.
"""

from search_spaces.space import Point
from sweeps.folder.manifest import SweepManifest, load_manifest
from sweeps.folder.results import Final, FinalTrial, Results, Trial
from sweeps.folder.selection import default_objective, recommended_trial
from sweeps.folder.storage import Storage
from trainables.scoring.metrics import COSTS
from trainables.scoring.spec import Objective


def current_final(results: Results) -> Final | None:
    """Return the final run if it has the settings of the present choice. Another seed is the same choice."""
    final, choice = results.final, recommended_trial(results)
    if not final or not choice or not results.has_final_run:
        return None
    return final if any(trial.id == final.of for trial in seeds_of(results, choice)) else None


def seeds_of(results: Results, choice: Trial) -> list[Trial]:
    """Return the trials that differ from `choice` in their seed at most."""
    return [t for t in results.trials if t.arm == choice.arm and _unseeded(t) == _unseeded(choice)]


def _unseeded(trial: Trial) -> Point:
    return {name: value for name, value in trial.as_found.items() if name != "seed"}


def awaits_final_run(results: Results) -> bool:
    """Whether the sweep has a choice, and its final run has yet to begin or to end."""
    choice, final = recommended_trial(results), current_final(results)
    if not results.has_final_run or not choice or not results.kind.is_prepared:
        return False
    return results.kind_of(choice).trains and (final is None or final.status == "stopped")


def compared_by(results: Results, trial: FinalTrial) -> Objective:
    """Return the score on the eval rows that decides between the final model and the sweep's own."""
    scored = (goal for goal in results.objectives if goal.metric not in COSTS)
    return next((goal for goal in scored if goal.metric in trial.metrics), default_objective(results))


def unmet_requirement(results: Results, trial: FinalTrial) -> str | None:
    """Return a score of `search.require` that the sweep's own model meets on eval, and `trial` does not."""
    own = results.trial(str(results.best)).metrics
    for metric, required in results.require.items():
        if metric in COSTS or metric not in trial.metrics:
            continue
        if required.holds(own.get(metric)) and not required.holds(trial.metrics[metric]):
            return metric
    return None


def final_in_use(results: Results) -> FinalTrial | None:
    """Return the final run's trial if it has finished, and is no worse on eval than the sweep's own."""
    final = current_final(results)
    if not final or final.status != "finished" or not (trial := final.trial):
        return None
    if trial.ruined or unmet_requirement(results, trial):
        return None
    goal, own = compared_by(results, trial), results.trial(str(results.best)).metrics
    if goal.metric not in own or goal.metric not in trial.metrics:
        return None
    return trial if goal.cost(trial.metrics[goal.metric]) <= goal.cost(own[goal.metric]) else None


def default_trial(results: Results) -> Trial | None:
    """Return the trial whose model `export`, `predict`, MLflow and `model: FOLDER` take."""
    return final_in_use(results) or (results.trial(results.best) if results.best else None)


def fetch_final_scores(results: Results, storage: Storage) -> None:
    """Download the final model's answers for the report, if the sweep is at a URL."""
    if trial := final_in_use(results):
        storage.fetch(trial.folder, "scores-*")


def manifest_for(trial: Trial, storage: Storage) -> SweepManifest:
    """Return the manifest that a trial was trained under, and fetch its tokens and any copies of models.

    Its paths start from the sweep's folder, also for a final run, which has rows and labels of its own.
    """
    storage.fetch("models")
    if not isinstance(trial, FinalTrial):
        storage.fetch("tokens")
        return load_manifest(storage.folder).of_arm(trial.arm)
    for files in ("sweep.json", "tokens/*", "trials/*/scores-*", "trials/*/curves.jsonl"):
        storage.fetch(trial.run_dir, files)
    manifest = load_manifest(storage.folder / trial.run_dir)
    data = manifest.data.having(
        dirs={model: trial.run_dir / tokens for model, tokens in manifest.data.dirs.items()},
        retain_dirs={model: trial.run_dir / tokens for model, tokens in manifest.data.retain_dirs.items()},
    )
    return manifest.having(data=data)
