"""An arm that prompts, from the sweep file to its export."""

import json
import re
import shutil

import pytest

import sweeps
from sweeps.summary.notes import cautions
from tests.sweeps.played import counts, opened, play
from tests.tiny_sweep import tiny_sweep
from trainables.training.trial_files import read_scores


def with_arms(model, search=(), **arms):
    return tiny_sweep(model) | {"arms": arms, "search": {"trials": 4, "seeds": 3, **dict(search)}}


def by_seed(trial):
    return {"eval_loss": 1 + trial.settings.get("shots", 5) / 10 + trial.settings.get("seed", 0) % 7 / 100}


def test_settings_of_training_make_no_trials_and_the_preset_keeps_what_fits(tiny_model):
    sweep = with_arms(tiny_model(), asked={"method": "prompt", "system": {"choice": [None, "help"]}}, lora={})
    (sweep["train"]["lr"], sweep["train"]["micro_batch_size"]) = {"choice": [0.1, 0.2]}, {"choice": [1, 2]}
    arm = sweeps.plan(sweep)["arms"]["asked"]
    # Four rows of this data and a fifth are over the 256 tokens of this model's context.
    assert arm["searched"] == {"shots": {"choice": [0]}, "system": {"choice": [None, "help"]}}
    assert (arm["trials"], arm["confirm_trials"], arm["steps"], arm["trainable_parameters"]) == (2, 1, 0, 0)
    assert not {"lr", "steps", "rank", "max_length"} & arm["first_trial"].keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shots": {"choice": [0, 9]}}, r"arms.asked: With shots: 9, .* a context of 256\. .* Lower shots"),
        ({"shots": 145}, "arms.asked: shots is 145, and the train split has 144 rows"),
        ({"system": "zebra " * 50}, "Shorten system"),
    ],
)
def test_a_prompt_that_cannot_be_made_is_refused_before_any_trial(tiny_model, settings, message):
    with pytest.raises(sweeps.InputError, match=message):
        sweeps.plan(with_arms(tiny_model(), asked={"method": "prompt"} | settings))


@pytest.mark.parametrize("search", [{}, {"seeds": "auto"}, {"proxy": {"steps": 2}}, {"trials": 2}], ids=str)
def test_an_arm_with_nothing_random_is_confirmed_once_at_most_also_after_a_stop(tiny_model, tmp_path, search):
    sweep = with_arms(
        tiny_model(),
        search,
        none={"method": "prompt", "shots": 0},
        some={"method": "prompt", "shots": {"int": [1, 2]}, "system": {"choice": ["a", "the"]}},
        lora={},
    )
    play(opened(tmp_path, sweep)[0], by_seed, most=5)
    results = play(opened(tmp_path, sweep)[0], by_seed)
    confirmed = counts(results, "confirm")
    assert (results.status, confirmed["none"] <= 1, results.verdict.arms["none"].once) == (
        "finished",
        True,
        True,
    )
    assert not results.verdict.arms["some"].once
    assert not any("unequal budgets" in caution for caution in cautions(results))
    assert not any(trial.stands_for for trial in results.trials if trial.arm != "lora")


@pytest.mark.parametrize("chat", [False, True])
def test_it_exports_as_a_prompt_that_answers_as_the_trial_did(tiny_model, tmp_path, monkeypatch, chat):
    sweep = with_arms(tiny_model("llama"), asked={"method": "prompt", "shots": 1, "system": "please help"})
    sweep |= {"data": sweep["data"] | {"chat": chat}, "metrics": ["exact_match"], "max_new_tokens": 3}
    (trial,) = sweeps.train(sweep, out=tmp_path / "run", quiet=True).trials
    done = sweeps.export(tmp_path / "run", tmp_path / "out")
    assert done.check.loss == pytest.approx(trial.metrics["eval_loss"], abs=1e-4)
    assert (done.format, list(done.path.glob("*.safetensors"))) == ("prompt", [])

    monkeypatch.chdir(done.path)
    code, names = re.search(r"```python\n(.*?)```", (done.path / "README.md").read_text(), re.DOTALL)[1], {}
    exec(code.replace("max_new_tokens=64", "max_new_tokens=3"), names)
    for row in read_scores(tmp_path / "run" / trial.folder, "eval").predictions:
        turns = [{"role": "user", "content": row.prompt.removeprefix("User: ").removesuffix("\nAssistant:")}]
        assert names["answer"](turns if chat else row.prompt) == row.prediction.strip()

    with pytest.raises(sweeps.InputError, match="is a prompt, and has no weights"):
        sweeps.export(tmp_path / "run", tmp_path / "merged", format="merged")
    (again,) = sweeps.train(tmp_path / "run", trial=trial.id, out=tmp_path / "again", quiet=True).trials
    assert again.metrics["eval_loss"] == trial.metrics["eval_loss"]
    if chat:  # a random model's loss hardly depends on what it reads, and here less than the tolerance
        return

    saved = shutil.copytree(tmp_path / "run", tmp_path / "other") / trial.model_dir / "prompt.json"
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"examples": [], "system": ""}))
    with pytest.raises(sweeps.SweepError, match="was not kept"):
        sweeps.export(tmp_path / "other", tmp_path / "wrong")


def test_a_finished_sweep_grows_by_an_arm_that_prompts(tiny_model, tmp_path):
    sweep = with_arms(tiny_model(), {"trials": 1, "seeds": 0}, lora={"max_length": 96, "steps": 1})
    del sweep["train"]["max_length"]
    (trained,) = play(opened(tmp_path, sweep)[0]).trials
    sweep["arms"]["asked"] = {"method": "prompt", "shots": 1}
    kept, prompted = play(opened(tmp_path, sweep)[0]).trials
    assert (kept.started_at, prompted.status) == (trained.started_at, "finished")
    tokens = [
        read_scores(tmp_path / one.folder, "eval").rows["eval_loss"].weights for one in (kept, prompted)
    ]
    assert tokens[0] == tokens[1]
