"""An arm that leaves a sweep that has begun, and comes back."""

import shutil

import pytest

import sweeps
from sweeps.report.write import write_files
from tests.sweeps.played import counts, opened, play
from tests.sweeps.test_growing import BOWL, again, bowl
from tests.tiny_sweep import tiny_sweep


def test_the_verdict_without_the_winner_is_that_of_the_rest_until_it_is_back(tmp_path):
    before, _ = again(tmp_path)
    of_b = [trial.id for trial in before.trials if trial.arm == "b"]
    after, notes = again(tmp_path, "arms.b=null")
    assert (before.verdict.winner, after.verdict.choice, list(after.verdict.arms)) == ("b", "a", ["a"])
    assert after.trials == [trial for trial in before.trials if trial.arm == "a"]
    assert [trial.id for trial in after.set_aside] == of_b
    assert "b is dropped, with 6 trials set aside" in notes
    assert "The arm b was dropped" in write_files(tmp_path).read_text()
    assert sweeps.status(tmp_path)["dropped_arms"] == ["b"]
    assert again(tmp_path, "arms.b=null") == (after, "")

    back, notes = again(tmp_path)
    assert (back.trials, back.verdict, back.set_aside) == (before.trials, before.verdict, [])
    assert "b is back, with 6 trials" in notes


def test_a_stopped_sweep_spends_nothing_more_on_a_dropped_arm(tmp_path):
    stopped = play(opened(tmp_path, BOWL)[0], bowl, most=3)
    of_b = [trial.id for trial in stopped.trials if trial.arm == "b"]
    after, _ = again(tmp_path, "arms.b=null")
    assert [trial.id for trial in after.all_trials if trial.arm == "b"] == of_b != []
    assert counts(after, "search") == {"a": 4}
    assert counts(again(tmp_path)[0], "search") == {"a": 4, "b": 4}


def test_an_arm_cannot_come_back_as_another(tmp_path):
    again(tmp_path)
    again(tmp_path, "arms.b=null")
    with pytest.raises(sweeps.InputError, match=r"arms.b.rank was 4 and is now 8"):
        opened(tmp_path, BOWL, ["arms.b.rank=8"])


def test_a_dropped_arm_takes_its_model_along_and_its_trials_still_answer(tmp_path, tiny_model):
    other, out = str(shutil.copytree(tiny_model().path, tmp_path / "other")), tmp_path / "out"
    content = tiny_sweep(tiny_model(), steps=2, rank=4) | {"search": {"trials": 1, "seeds": 0}}
    content |= {"arms": {"one": {}, "two": {"model": other}}, "max_new_tokens": 3}
    before, _ = again(out, content=content, score=None)
    answer = sweeps.predict(out, ["Where is my card?"], "two")

    after, _ = again(out, "arms.two=null", content=content, score=None)
    assert list(after.untrained) == [content["model"]]
    assert sweeps.predict(out, ["Where is my card?"], "two-01") == answer
    with pytest.raises(sweeps.InputError, match="The arm two was dropped"):
        sweeps.predict(out, ["Where is my card?"], "two")

    back, _ = again(out, content=content, score=None)
    assert (back.trials, back.untrained) == (before.trials, before.untrained)
