"""Which trials are pruned, and where: the scheduler's thresholds with the real loop, and with a user's
reports.
"""

import json
import tarfile

import pytest

from sweeps.driver.loop import job_for
from sweeps.folder.results import Trial, read_results
from sweeps.scheduling.pruning import SIXTHS, THIRDS, thresholds_among
from sweeps.scheduling.scheduler import Scheduler
from tests.released.conftest import RELEASES
from tests.sweeps.played import OWN, opened, play
from tests.tiny_sweep import tiny_sweep
from trainables.runners.record_queue import RecordQueue
from trainables.runners.worker import job_of, tune_config
from trainables.scoring.spec import Objective
from trainables.training.loop import run_trial
from trainables.training.pruning import Curve
from trainables.training.user_trainer import run_user_trainer

LOSS, SCORE = Objective(), Objective(metric="exact_match", direction="max")
# A large model: all that matters happens within a few percent.
LEADER = [0.70, 0.64, 0.62, 0.61, 0.605, 0.601, 0.598, 0.596, 0.594, 0.593, 0.592, 0.591]


def pruned_at(curve, peers, objective=LOSS, *, end_on="last"):
    """All have a score for each twelfth."""
    trials = [
        Trial(
            id=str(number),
            arm="a",
            status="finished",
            settings={},
            rungs=dict(zip(range(1, 11), scores, strict=False)),
            metrics={objective.metric: scores[-1]},
        )
        for number, scores in enumerate(peers)
    ]
    thresholds = thresholds_among(trials, objective, reported=False)
    costs = list(map(objective.cost, curve))
    for rung in sorted(thresholds):
        kept = min(costs[:rung]) if end_on == "best" else float("inf")
        if thresholds[rung].stops(Curve(dict(enumerate(costs[:rung], 1))), rung, kept):
            return rung
    return None


def test_a_trial_is_pruned_once_it_levels_off_far_behind_and_a_close_one_never():
    assert pruned_at([loss * 1.3 for loss in LEADER], [LEADER]) == 6
    assert pruned_at([loss * 1.05 for loss in LEADER], [LEADER]) is None


def test_a_slow_starter_that_wins_is_spared_though_it_is_far_behind():
    fast = [2.0, 1.2, 0.9, 0.8, 0.8, 0.81, 0.82, 0.83, 0.84, 0.85, 0.86, 0.87]
    slow = [2.5, 2.45, 2.35, 2.15, 1.85, 1.45, 1.0, 0.85, 0.8, 0.79, 0.78, 0.78]
    assert pruned_at(slow, [fast, fast]) is None
    assert pruned_at([2.5 - 0.01 * step**0.5 for step in range(12)], [fast, fast]) == 4


def test_an_overfitting_trial_is_pruned_unless_it_ends_on_a_checkpoint_that_leads():
    overfits = [0.65, 0.60, 0.58, 0.60, 0.63, 0.66, 0.69, 0.72, 0.75, 0.78, 0.81, 0.84]
    assert pruned_at(overfits, [LEADER]) == 7
    assert pruned_at(overfits, [LEADER], end_on="best") is None


def test_a_plateau_before_a_late_decay_is_no_reason_to_prune():
    leader = [3.0, 2.8, 2.7, 2.7, 2.7, 2.7, 2.7, 2.7, 2.7, 2.7, 2.2, 2.0]
    winner = [3.0, 2.7, 2.6, 2.61, 2.62, 2.6, 2.6, 2.6, 2.6, 2.6, 2.1, 1.9]
    assert pruned_at(winner, [leader]) is None


@pytest.mark.parametrize("scale", [1, 100])
def test_a_task_metric_prunes_nothing_until_it_has_taken_off(scale):
    peer = [scale * score for score in (0, 0, 0.01, 0.02, 0.02, 0.04, 0.1, 0.5, 0.6, 0.7, 0.8, 0.8)]
    assert pruned_at([0] * 12, [peer, peer], SCORE) == 8


def grid_sweep(model, rates, **train):
    content = tiny_sweep(model, rank=4, lr={"grid": rates}, **train)
    content["data"] |= {"limit": {"eval": 2}}
    return content | {"search": {"trials": len(rates), "seeds": 0}}


@pytest.mark.parametrize(("steps", "rungs"), [(96, SIXTHS), (6, THIRDS)])
def test_a_trial_has_as_many_rungs_as_are_cheap(tiny_model, tmp_path, steps, rungs):
    recorder, _ = opened(tmp_path, grid_sweep(tiny_model(), [1e-3, 2e-3, 3e-3], steps=steps))
    scheduler = Scheduler(recorder)
    scheduler.next()  # the untrained model
    assert scheduler.next().terms["rungs"] == rungs


def test_a_resumed_trial_is_pruned_at_the_step_of_an_unbroken_one(tiny_model, tmp_path):
    content = grid_sweep(tiny_model(), [3e-2, 1e-6, 2e-6], steps=48, checkpoint_every=8)
    whole = play(opened(tmp_path / "whole", content)[0]).trial("one-02")
    assert (whole.status, whole.steps, list(whole.rungs)) == ("pruned", 16, [2, 4])

    recorder, _ = opened(tmp_path / "cut", content)
    play(recorder, most=2)
    scheduler = Scheduler(recorder)
    assignment = scheduler.next()
    job = job_of(tune_config(job_for(assignment, recorder.manifest, recorder.storage, None)))
    for record in run_trial(job):
        if record.step > 8:
            break
        scheduler.take("one-02", record)
    resumed = play(opened(tmp_path / "cut", content)[0]).trial("one-02")
    assert (resumed.status, resumed.steps, resumed.rungs) == ("pruned", 16, whole.rungs)


def test_the_first_releases_rungs_are_read_as_the_thirds_that_they_were(tmp_path):
    with tarfile.open(RELEASES[0]) as archive:
        archive.extractall(tmp_path, filter="data")
    stored = json.loads((path := tmp_path / "runs/stopped/results.json").read_text())
    stored["trials"][0]["rungs"] = {"1": 5.0, "2": 4.0}
    path.write_text(json.dumps(stored))
    (results := read_results(path.parent)).save(path.parent)
    assert results.trials[0].rungs == read_results(path.parent).trials[0].rungs == {4: 5.0, 8: 4.0}


@pytest.mark.parametrize(("returns", "status"), [("min", "finished"), ("last", "pruned")])
def test_a_trainer_is_judged_by_its_best_report_unless_it_returns_its_last(tmp_path, returns, status):
    (tmp_path / f"ends_{returns}.py").write_text(
        "def last(losses): return losses[-1]\n"
        "def train(settings, report):\n"
        "    turn, low = settings['options']['turn'], 1 + settings['options']['turn'] / 100\n"
        "    losses = [low + 0.02 * (step - turn) ** 2 for step in range(1, 19)]\n"
        "    for step, loss in enumerate(losses, 1): report(step, eval_loss=loss)\n"
        f"    return {{'eval_loss': {returns}(losses)}}\n"
    )
    content = OWN | {"trainer": f"ends_{returns}:train", "search": {"trials": 3, "seeds": 0}}
    content["arms"] = {"a": {"lr": 1e-3, "rank": 4, "options": {"turn": {"grid": [16, 5, 17]}}}}
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(content))
    recorder, _ = opened(tmp_path / "out", file)
    scheduler = Scheduler(recorder)
    while assignment := scheduler.next():
        job = job_for(assignment, recorder.manifest, recorder.storage, None)
        run_user_trainer(job, queue := RecordQueue(job))
        for record in queue.take():
            scheduler.take(assignment.trial.id, record)
    assert recorder.results.trial("a-02").status == status
