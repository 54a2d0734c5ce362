"""`train_rows`: nested samples of the train split, and what the report makes of them."""

import json

import numpy as np
import pytest

import sweeps
from sweeps.folder.results import Arm
from sweeps.folder.selection import trials_of
from sweeps.report.more_data import more_data
from sweeps.report.write import write_files
from sweeps.scheduling.pruning import thresholds_for
from tests.jobs import make_job
from tests.sweeps.played import opened, play
from tests.sweeps.verdict.synthetic import add_trial, score_rows, sweep
from tests.tiny_sweep import tiny_sweep
from trainables.data.finetune.prepare import prepare_data
from trainables.data.finetune.store import Dataset
from trainables.data.spec import DataSpec
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache


def by_epochs(model, train_rows, **search):
    content = tiny_sweep(model, steps=None, epochs=2, train_rows=train_rows) | {"search": search}
    del content["train"]["lr"]
    return content


def test_smaller_samples_are_inside_larger_ones_whatever_the_seed(tiny_model, tmp_path):
    def rows(**settings):
        trainer = Trainer(make_job(tiny_model(), tmp_path, steps=None, epochs=2, **settings), ModelCache())
        assert trainer.total_steps == 2 * -(-len(trainer.rows) // 4)
        return [tuple(example.ids) for example in trainer.rows]

    few, more, everything = rows(train_rows=6, seed=1), rows(train_rows=21, seed=2), rows()
    assert (len(set(few)), len(set(more))) == (6, 21)
    assert set(few) < set(more) < set(everything)
    assert few == rows(train_rows=6, seed=3) != everything[:6]
    assert rows(train_rows=48) == everything


def test_a_conversation_that_is_split_counts_once_and_stays_whole(tiny_model, tmp_path):
    source = tiny_model().model_copy(update={"path": tmp_path / "tokenizer"})
    tokenizer = tiny_model().tokenizer()
    # Only the last answer is marked, so each needs an example of its own.
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        "{{ eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(source.path)
    rows = [[{"role": role, "content": str(n)} for role in ["user", "assistant"] * 2] for n in range(20)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    data = Dataset(prepare_data(DataSpec(train="chats.jsonl"), tmp_path, [source], 128)[0])
    firsts = [tokenizer.decode(one.ids).split("<")[0] for one in data.training(128, "completion", 5)]
    assert (len(firsts), len(set(firsts)), data.sizes(128).whole_rows) == (10, 5, 18)


def test_the_plan_and_the_presets_follow_it_and_too_many_are_refused(tiny_model):
    few, more = (sweeps.plan(by_epochs(tiny_model(), rows))["arms"]["one"] for rows in (40, 144))
    assert (few["steps"], more["steps"]) == (20, 72)
    assert few["first_trial"]["lr"] > more["first_trial"]["lr"]
    with pytest.raises(sweeps.InputError, match="train_rows is 145, and the train split has 144 rows"):
        sweeps.plan(by_epochs(tiny_model(), {"grid": [40, 145]}))


def test_a_sample_is_pruned_only_by_its_own_size_and_the_report_draws_each(tiny_model, tmp_path):
    content = by_epochs(tiny_model(), {"grid": [10, 40, None]}, trials=6, seeds=2)
    recorder = opened(tmp_path, content)[0]
    results = play(recorder, lambda trial: {"eval_loss": 10 / (trial.settings.get("train_rows") or 144)})
    search = trials_of(recorder.results, "search", "one")
    for trial in search:
        trial.rungs = dict.fromkeys((4, 8), trial.metrics["eval_loss"])
    (drawn,) = more_data(results, tmp_path).chart["data"]
    assert (drawn["x"], drawn["y"]) == ([10, 40, 144], [1, 10 / 40, 10 / 144])
    assert thresholds_for(search[0], search, recorder.manifest)[8].final == 1.1
    assert "from 40 to 144 rows" in write_files(tmp_path).read_text()


@pytest.mark.parametrize(
    ("gain", "seeds", "steps", "said"),
    [
        (0.3, [1.0, 1.01, 0.99], 50, "still more rows may help"),
        (0.3, [1.0, 1.2, 0.8], 50, "within the noise"),
        (0.01, [1.0, 1.0001, 0.9999], 50, "within the noise"),
        (-0.3, [1.0, 1.01, 0.99], 50, "more rows did not help"),
        (0.3, [1.0], 50, "cannot be told from noise"),
        (0.3, [1.0, 1.01, 0.99], 20, "read only 160 rows"),
    ],
)
def test_the_sentence_claims_no_more_than_rows_and_seeds_show(tmp_path, gain, seeds, steps, said):
    results, losses = sweep(), np.random.default_rng(0).gamma(4, 0.25, 100)
    for rows, change in ((100, 0), (400, np.resize([0.2, -0.2], 100) - gain)):
        trial = add_trial(results, "lora", {}, {"train_rows": rows, "batch_size": 8}, steps=steps)
        score_rows(tmp_path, trial, "eval", 1 + losses + change)
    results.arms["lora"] = Arm(budget=2, searched={"train_rows": {"grid": [100, 400]}}, finalist=trial.id)
    for seed, loss in enumerate(seeds):
        add_trial(results, "lora", {"eval_loss": loss}, {"seed": seed}, stage="confirm", repeats=trial.id)
    (finding,) = more_data(results, tmp_path).findings
    assert said in finding
