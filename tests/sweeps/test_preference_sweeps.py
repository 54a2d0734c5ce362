"""`task: preference` through the commands that need no Ray."""

import json

import pytest

import sweeps
from sweeps.config.sweep_file import read_sweep
from trainables.errors import InputError

PAIRS = [{"prompt": f"order {n}:", "chosen": " refund", "rejected": " shipping help"} for n in range(40)]
LABELLED = [{"prompt": f"order {n}:", "completion": " refund", "label": bool(n % 2)} for n in range(60)]


@pytest.fixture
def sweep_on(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(rows, **arms):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {
            "task": "preference",
            "model": str(tiny_model("llama").path),
            "data": {"train": "rows.jsonl", "eval": 0.2, "test": 0.2, "limit": {"train": 8}},
            "train": {"steps": 2, "max_length": 32, "precision": "fp32"},
            "arms": arms,
        }

    return make


def test_eval_loss_is_an_objective_only_for_one_loss_at_one_beta(sweep_on):
    by_loss, fixed = {"search.objective": "eval_loss"}, {"loss": "dpo", "beta": 0.1}
    assert sweeps.plan(sweep_on(PAIRS, a=fixed, b=fixed | {"method": "full"}), by_loss)["arms"].keys() == {
        *"ab"
    }
    for other, differs in (
        ({"loss": "dpo"}, "beta"),
        ({"beta": 0.2}, "beta"),
        (fixed | {"loss": "kto"}, "loss"),
    ):
        with pytest.raises(InputError, match=f"eval_loss cannot compare trials that differ in {differs},"):
            sweeps.plan(sweep_on(PAIRS, a=fixed, b=other), by_loss)


def test_a_loss_that_needs_pairs_is_refused_for_labelled_rows(sweep_on):
    with pytest.raises(InputError, match="loss simpo needs a chosen and a rejected answer"):
        sweeps.plan(sweep_on(LABELLED, kto={"loss": "kto"}, simpo={"loss": "simpo"}))


@pytest.mark.parametrize(
    ("rows", "arms"), [(PAIRS, {"sft", "dpo", "orpo", "simpo", "kto"}), (LABELLED, {"sft", "kto"})]
)
def test_init_compares_the_losses_that_the_rows_can_feed(sweep_on, rows, arms):
    (written,) = sweeps.init("rows.jsonl", model=sweep_on(rows)["model"], quiet=True)
    sweep = read_sweep(written, ["metrics=[preference_accuracy]"]).sweep
    assert (set(sweep.values_of("loss")), sweep.search.objective) == (arms, ("preference_accuracy",))


def test_a_trial_is_finished_exported_and_asked(sweep_on):
    sweeps.train(sweep_on(PAIRS, dpo={"loss": "dpo"}), out="run", quiet=True)
    (final,) = sweeps.finish("run", with_eval=True, quiet=True).trials
    assert final.steps == 32 // 8 * 2  # all but the test rows, twice over as before
    check = sweeps.export("run-final", "model").check
    assert check.loss == pytest.approx(final.metrics["eval_chosen_loss"], rel=1e-4)
    assert sweeps.predict("run-final", PAIRS[:1])[0]["prompt"] == "order 0:"
    with pytest.raises(InputError, match="loss dpo, and --format trl writes only supervised"):
        sweeps.export("run", "config", format="trl")


def test_plan_counts_less_work_for_the_chosen_answers_alone(sweep_on):
    rows = [row | {"prompt": "please help " * 8 + row["prompt"]} for row in PAIRS]
    content = sweep_on(rows, sft={"loss": "sft"}, dpo={"loss": "dpo"})
    sft, dpo = (arm["flops_per_trial"] for arm in sweeps.plan(content)["arms"].values())
    assert 0.7 * dpo < sft < dpo
