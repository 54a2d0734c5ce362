"""`search.proxy`: the search runs on something cheaper, and only the real thing is judged and handed over."""

import pytest

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.preflight.preparation import prepare
from sweeps.preflight.single_trial import repeat_of
from sweeps.scheduling.proxy import proxy_point
from sweeps.summary.comparison import comparison
from tests.sweeps.played import OWN, opened, play
from tests.tiny_sweep import tiny_sweep
from trainables.errors import InputError


def with_proxy(tiny_model, **proxy):
    content = tiny_sweep(tiny_model("llama"), steps=8, rank=4, lr={"loguniform": [1e-3, 2e-2]})
    proxy = proxy or {"model": str(tiny_model("gpt2").path), "steps": 2}
    return content | {"search": {"trials": 2, "seeds": 1, "proxy": proxy}}


def test_the_search_runs_on_the_proxy_and_its_best_is_confirmed_on_the_real_thing(tiny_model, tmp_path):
    content, real, small = with_proxy(tiny_model), str(tiny_model("llama").path), str(tiny_model("gpt2").path)
    content["arms"]["one"]["baseline"] = {"lr": 1e-6}
    stopped = play(opened(tmp_path, content)[0], most=3)
    assert [trial.status for trial in stopped.trials] == ["finished", "finished"]
    assert stopped.best is None
    with pytest.raises(InputError, match=r"only trials on search\.proxy"):
        sweeps.export(tmp_path, to=tmp_path / "out", trial="one")

    recorder, _ = opened(tmp_path, content)
    results = play(recorder)
    *search, confirm = results.trials
    assert [(t.settings["model"], t.steps, t.model_dir) for t in search] == [(small, 2, None)] * 2
    best = min(search, key=lambda trial: trial.metrics["eval_loss"])
    assert (confirm.settings["model"], confirm.steps, confirm.repeats) == (real, 8, best.id)
    assert confirm.settings["lr"] == best.stands_for["lr"]
    assert (results.best, list(results.untrained)) == (confirm.id, [real])
    notes = " ".join(comparison(results).notes)
    assert f"The search ran on a proxy ({small}, 2 steps)" in notes
    assert "from the baseline (on the proxy, eval split" in notes
    assert repeat_of(recorder.storage, best.id, [])[1].point == best.ran_with

    with pytest.raises(InputError, match=r"search\.proxy\.steps was 2 and is now 3"):
        opened(tmp_path, content, ["search.proxy.steps=3"])


def test_a_proxy_runs_at_the_rate_that_a_sweep_of_its_size_would_start_from(tiny_model):
    def first(content):
        preparation = prepare(read_sweep(content))
        space = preparation.coverages["one"].space
        return space.point(space.known_good), preparation.manifest

    content = tiny_sweep(tiny_model(), steps=800, warmup=80, eval_every=160)
    del content["train"]["lr"]
    real, manifest = first(content | {"search": {"proxy": {"steps": 50}}})
    short, _ = first(content | {"train": content["train"] | {"steps": 50, "warmup": 5, "eval_every": 10}})
    assert short["lr"] > 1.2 * real["lr"]
    assert proxy_point(real, "one", manifest) == short | {"lr": pytest.approx(short["lr"], rel=0.1)}
    assert proxy_point(real | {"warmup": 0.1}, "one", manifest)["warmup"] == 0.1
    assert proxy_point(real | {"steps": 40}, "one", manifest) is None


def test_a_trainer_gets_the_proxys_steps_in_the_search_alone(tmp_path):
    search = {"trials": 2, "seeds": 1, "proxy": {"steps": 50}}
    content = OWN | {"arms": {"a": {"epochs": 3}}, "search": search}
    results = play(opened(tmp_path, content)[0], lambda trial: {"eval_loss": trial.settings["lr"]})
    lengths = [(trial.settings.get("steps"), trial.settings.get("epochs")) for trial in results.trials]
    assert lengths == [(50, None), (50, None), (None, 3)]


def test_the_plan_counts_the_search_at_the_proxys_cost(tiny_model):
    content = with_proxy(tiny_model, steps=2)
    content["train"] |= {"steps": 2000}
    content["search"] |= {"trials": 8}
    arm = sweeps.plan(content, ["resources.gpu=RTX 4090", "resources.device=auto"])["arms"]["one"]
    assert 1 < arm["seconds"] / arm["seconds_per_trial"] < 1.1


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["search.proxy={}"], "give a model, steps or both"),
        (["search.proxy.step=5"], "Did you mean steps"),
        (["search.seeds=0"], "would never be trained"),
        (["search.finish_in=1h"], "nothing of the real trials"),
        (["train.epochs={choice: [1, 2]}"], "one searches epochs, which the proxy replaces"),
        (["train.epochs=1", "train.batch_size={choice: [2, 4]}"], "a larger batch would see more"),
        (["train.targets=[q_proj]"], "q_proj"),
        (["search.proxy.model=./absent"], "absent"),
    ],
)
def test_a_proxy_that_cannot_stand_in_is_refused_before_training(tiny_model, overrides, said):
    with pytest.raises(InputError, match=said):
        prepare(read_sweep(with_proxy(tiny_model), overrides))
