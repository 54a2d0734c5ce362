"""`sweepwright status` and `sweeps.status`: where a sweep stands, from its folder alone.

It is asked often and beside a running sweep, so it reads only `sweep.json` and `results.json`, writes
nothing, and imports no heavy library.
"""

import time
from pathlib import Path
from typing import Any

from sweeps.folder.final_model import awaits_final_run, current_final
from sweeps.folder.results import Results, Trial
from sweeps.folder.selection import best_of, best_of_arm, contenders, ranked_arms
from sweeps.folder.storage import Storage, open_storage
from sweeps.scheduling.time_left import time_left
from sweeps.summary.activity import activities, activity
from sweeps.summary.figures import judged_metric
from sweeps.summary.final_notes import on_final_run
from sweeps.summary.headline import headline
from sweeps.terminal.status_view import ArmStatus, Progress, Status


def status(folder: str | Path) -> dict[str, Any]:
    """Say who leads the sweep in `folder`, each arm's best so far, what is running, and the time left.

    The sweep may be running, stopped, killed or finished. Nothing in its folder changes.
    """
    return status_of(open_storage(folder)).model_dump(mode="json")


def status_of(storage: Storage) -> Status:
    # Asked before and after reading, so that a sweep that starts or ends meanwhile is not taken for killed.
    is_claimed = storage.is_claimed()
    if not storage.has("results.json"):
        name = str(storage) if is_claimed and not storage.has("sweep.json") else storage.manifest().sweep.name
        if is_claimed:
            return Status(name=name, status="running", headline="No trial has begun.", activity=["Starting"])
        return Status(name=name, status="stopped", headline="No trial has begun.")
    results, final = storage.results(), None
    if (begun := current_final(results)) and awaits_final_run(results):
        final = inner if (inner := storage.within(begun.folder)).has("results.json") else None
    # Once the search is over, what runs is the final run, which is a sweep of one trial.
    at_work = final if final and results.status != "running" else storage
    current = results if at_work is storage else at_work.results()
    is_claimed = is_claimed or (current.status == "running" and not storage.uri and storage.is_claimed())

    found = _standings(results if is_claimed else results.as_left())
    found.halted_by = results.halted_by or current.halted_by
    if is_claimed:
        found.status = "running"
    elif current.status == "running":
        found.status = "killed"
    elif results.status == "finished" and awaits_final_run(results):
        found.status = "stopped"
    is_training = is_claimed and current.status == "running"
    unfinished = [trial for trial in current.trials if trial.status == "running"]
    if at_work is not storage and begun:
        unfinished = [trial.model_copy(update={"id": f"{begun.of}-final"}) for trial in unfinished]
        current = current.model_copy(update={"trials": unfinished})
        found.final_run, found.reasons = "begun", []
    (found.running if is_training else found.interrupted).extend(map(_progress, unfinished))
    if is_training:
        found.activity = activities(current) or ["Waiting for a worker"]
    elif is_claimed:
        found.activity = ["Starting, or writing the report and MLflow's runs"]
    else:
        found.activity = list(map(activity, unfinished))
    if found.status == "finished":
        found.least_seconds_left = found.most_seconds_left = 0.0
    elif current.status not in ("finished", "failed") and (
        left := time_left(at_work.manifest(), current, time.time() if is_training else None)
    ):
        found.least_seconds_left, found.most_seconds_left = left
    return found


def _standings(results: Results) -> Status:
    verdict, objective = results.verdict, results.objectives[0]
    best = best_of(contenders(results), objective)
    found = Status(
        name=results.name,
        status=results.status,
        headline=headline(results),
        reasons=list(on_final_run(results)),
        leader=(verdict.leader if verdict else None) or (best.arm if best else None),
        choice=verdict.choice if verdict else None,
        best=results.best,
        metric=objective.metric,
        verdict_metric=judged_metric(results) if verdict else None,
        arms={arm: _arm(results, arm) for arm in ranked_arms(results)},
        dropped_arms=list(results.dropped_arms),
        warnings=results.warnings,
    )
    if results.has_final_run and (results.status != "finished" or awaits_final_run(results)):
        found.final_run = "waiting"
    elif current_final(results):
        found.final_run = "ended"
    return found


def _arm(results: Results, arm: str) -> ArmStatus:
    best, own = best_of_arm(results, arm), [trial for trial in results.trials if trial.arm == arm]
    return ArmStatus(
        best=best.id if best else None,
        score=best.metrics.get(results.objectives[0].metric) if best else None,
        is_stand_in=bool(best and best.stands_for),
        settings={k: v for k, v in best.point.items() if k in results.arms[arm].searched} if best else {},
        verdict=results.verdict.arms.get(arm) if results.verdict else None,
        ended=sum(trial.status != "running" for trial in own),
        failed=sum(trial.has_failed or trial.status == "diverged" for trial in own),
    )


def _progress(trial: Trial) -> Progress:
    return Progress.model_validate(trial, from_attributes=True)
