"""A sweep that is started again with other ranges, arms, metrics or objectives."""

import json
import math
import random
import shutil
from statistics import fmean

import pytest

import sweeps
from sweeps.folder.selection import trials_of
from sweeps.report.write import write_files
from sweeps.scheduling.scheduler import Scheduler
from tests.sweeps.played import OWN, counts, opened, play
from tests.tiny_sweep import tiny_sweep
from trainables.training.job import Record

BOWL = OWN | {
    "train": {"rank": 4, "steps": 10},
    "arms": {"a": {"lr": {"loguniform": [1e-5, 1e-3]}}, "b": {"lr": {"loguniform": [1e-3, 1e-1]}}},
    "metrics": [{"name": "speed", "direction": "max"}],
    "search": {"trials": 4, "seeds": 2},
}


def bowl(trial):
    lr, noise = trial.settings["lr"], random.Random(trial.settings["seed"]).gauss(0, 1e-3)
    return {"eval_loss": 1 + math.log10(lr / 1e-2) ** 2 + noise, "speed": 1 / lr}


def again(folder, *overrides, content=BOWL, score=bowl):
    recorder, notes = opened(folder, content, overrides)
    results = play(recorder, score)
    assert results.status == "finished"
    assert len({trial.id for trial in results.all_trials}) == len(results.all_trials)
    return sweeps.load_results(folder), " ".join(notes)


def kept(before, after):
    return [trial for trial in before.trials if trial in after.trials]


def test_a_wider_range_keeps_every_trial_and_confirms_a_new_finalist(tmp_path):
    before, _ = again(tmp_path)
    wider = "arms.a.lr={loguniform: [1e-5, 1e-1]}"
    same, notes = again(tmp_path, wider)
    assert (same.trials, "a has no trial left" in notes) == (before.trials, True)
    after, _ = again(tmp_path, wider, "search.trials=8")
    assert (kept(before, after), counts(after, "search")) == (before.trials, {"a": 8, "b": 8})
    finalist = after.trial(after.arms["a"].finalist)
    confirm = [t for t in after.trials if t.repeats == finalist.id]
    assert (finalist.settings["lr"] > 1e-3, len(confirm)) == (True, 2)
    assert after.verdict.arms["a"].mean == pytest.approx(fmean(bowl(t)["eval_loss"] for t in confirm))


@pytest.mark.parametrize("narrower", ["{loguniform: [1e-5, 1.2e-4]}", "{choice: [1e-6, 2e-6, 3e-6, 4e-6]}"])
def test_a_narrower_range_replaces_the_trials_outside_it_until_it_is_undone(tmp_path, narrower):
    before, _ = again(tmp_path)
    after, notes = again(tmp_path, f"arms.a.lr={narrower}")
    assert counts(after, "search") == {"a": 4, "b": 4}
    assert all(trial.settings["lr"] <= 1.2e-4 for trial in after.trials if trial.arm == "a")
    assert [t for t in before.trials if t.arm == "b"] == [t for t in after.trials if t.arm == "b"]
    assert before.arms["a"].finalist in [trial.id for trial in after.set_aside]
    assert "lr is out of range" in notes
    assert again(tmp_path, f"arms.a.lr={narrower}") == (after, "")
    assert "are set aside" in write_files(tmp_path).read_text()

    undone, _ = again(tmp_path)
    assert kept(before, undone) == before.trials
    assert len(set(counts(undone, "search").values())) == 1


def test_a_new_arm_gets_as_many_trials_as_the_others_have_had(tmp_path):
    before, _ = again(tmp_path)
    after, _ = again(tmp_path, "arms.c={method: lora}", "search.trials=3", "search.seeds=3")
    assert kept(before, after) == before.trials
    assert (counts(after, "search"), counts(after, "confirm")) == (
        dict.fromkeys("abc", 4),
        dict.fromkeys("abc", 3),
    )


def test_a_value_can_become_a_range_and_a_range_a_value(tmp_path):
    before, _ = again(tmp_path)
    after, _ = again(tmp_path, "train.rank={choice: [4, 8]}", "train.weight_decay={uniform: [0, 0.1]}")
    assert after.trials == before.trials
    after, _ = again(tmp_path, "train.dropout={choice: [0.1, 0.2]}")
    assert (kept(before, after), counts(after, "search")) == ([], {"a": 4, "b": 4})
    lr = before.trial("a-02").settings["lr"]
    after, _ = again(tmp_path, f"arms.a.lr={lr}")
    assert [trial.id for trial in trials_of(after, "search", "a")] == ["a-02"]


def test_another_objective_chooses_other_finalists_from_the_same_trials(tmp_path):
    before, _ = again(tmp_path)
    after, _ = again(tmp_path, "search.objective=speed")
    search = trials_of(before, "search")
    assert trials_of(after, "search") == search
    slowest = min(search, key=lambda trial: trial.settings["lr"])
    assert (after.verdict.metric, after.verdict.winner, after.arms["a"].finalist) == (
        "speed",
        "a",
        slowest.id,
    )
    assert after.trial(after.best).repeats == slowest.id


def test_a_trial_that_another_objective_pruned_is_replaced(tmp_path):
    scheduler = Scheduler(opened(tmp_path, BOWL)[0])
    pruned = Record(status="pruned", step=3, total_steps=10, rung=3, metrics={"eval_loss": 9.0})
    scheduler.take(scheduler.next().trial.id, pruned)
    again(tmp_path)
    after, _ = again(tmp_path, "search.objective=speed")
    assert ([t.id for t in after.set_aside], counts(after, "search")) == (["a-01"], {"a": 4, "b": 4})
    assert again(tmp_path)[0].trial("a-01").rungs == {3: 9.0}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.steps=20"], "train.steps was 10 and is now 20"),
        (["arms.a.steps={choice: [10, 20]}"], "arms.a.steps was 10 and is now"),
        (["train.rank=8"], "train.rank was 4 and is now 8"),
        (["train.weight_decay=0"], "train.weight_decay was not set and is now 0"),
        (["model=other"], "model was None and is now other"),
        (["arms.a.baseline={lr: 1e-4}"], "arms.a.baseline has changed"),
        (["arms.c={max_length: 1024}"], "the largest max_length.* was 512 and is now 1024"),
        (["metrics=[exact_match]"], "metrics no longer has speed"),
        (["metrics=[{name: speed, direction: min}]"], "metrics.speed.direction was max and is now min"),
    ],
)
def test_a_change_that_makes_trials_incomparable_is_refused_by_name(tmp_path, overrides, message):
    play(opened(tmp_path, BOWL)[0], bowl, most=1)
    stored = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    with pytest.raises(sweeps.InputError, match=message):
        opened(tmp_path, BOWL, [*overrides, "arms.new={lr: 1e-3}"])
    assert {path: path.read_bytes() for path in stored} == stored


def test_an_objective_that_chose_checkpoints_cannot_change(tmp_path):
    best = ["train.end_on=best", "train.eval_every=2"]
    again(tmp_path, *best)
    with pytest.raises(sweeps.InputError, match="eval_loss chose the checkpoint of a-01"):
        again(tmp_path, *best, "search.objective=speed")


def test_new_metrics_and_a_new_model_with_the_real_loop(tmp_path, tiny_model):
    content = tiny_sweep(tiny_model(), steps=2, rank=4) | {"search": {"trials": 1, "seeds": 1}}
    first, _ = again(tmp_path / "out", content=content, score=None)

    # No answers were stored, so the finalist is confirmed again, and the untrained model scored again.
    content |= {"metrics": ["exact_match"]}
    second, notes = again(tmp_path / "out", content=content, score=None)
    assert [(t.id, t.outdated, "exact_match" in t.metrics) for t in second.trials] == [
        ("one-01", False, False),
        ("one-s1", True, False),
        ("one-s2", False, True),
    ]
    assert (second.verdict.arms["one"].mean, "confirmed again" in notes) == (
        first.trial("one-s1").metrics["eval_loss"],
        True,
    )

    # Now they are, so a further metric trains nothing.
    (tmp_path / "sizes.py").write_text("def size(prediction, row): return len(prediction)\n")
    content["metrics"].append({"function": "sizes:size", "direction": "min"})
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(content))
    third, _ = again(tmp_path / "out", content=file, score=None)
    answers = json.loads((tmp_path / "out/trials/one-s2/scores-eval.json").read_text())["predictions"]
    assert [trial.ended_at for trial in third.trials] == [trial.ended_at for trial in second.trials]
    assert third.trial("one-s2").metrics["size"] == fmean(len(row["prediction"]) for row in answers)

    other = str(shutil.copytree(tiny_model().path, tmp_path / "other"))
    file.write_text(json.dumps(content | {"arms": {"two": {"model": other}, "one": {}}}))
    fourth, _ = again(tmp_path / "out", "search.objective=size", content=file, score=None)
    assert fourth.untrained_dirs == {content["model"]: "untrained/1", other: "untrained/2"}
    assert {t.set_aside for t in fourth.set_aside} == {"size was not measured"}
    assert (fourth.verdict.metric, [arm.n for arm in fourth.verdict.arms.values()]) == ("size", [2, 2])
    write_files(tmp_path / "out")


def test_answers_that_an_earlier_release_scored_otherwise_are_scored_again(tmp_path, tiny_model):
    content = tiny_sweep(tiny_model(), steps=2, rank=4) | {"metrics": ["token_f1"]}
    first, _ = again(tmp_path, content=content, score=None)
    right, first.trials[0].metrics["token_f1"] = first.trials[0].metrics["token_f1"], 0.987
    first.save(tmp_path)
    assert again(tmp_path, content=content, score=None)[0].trials[0].metrics["token_f1"] == 0.987
    stored = json.loads((tmp_path / "sweep.json").read_text())
    stored["data"]["scoring"] = 0
    (tmp_path / "sweep.json").write_text(json.dumps(stored))
    second, _ = again(tmp_path, content=content, score=None)
    assert [trial.metrics["token_f1"] for trial in second.trials] == [right]
