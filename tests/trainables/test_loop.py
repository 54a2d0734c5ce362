import pickle
import resource
import signal

import pytest
import torch
import transformers

from tests.jobs import finish, make_job, started, stock_eval_loss
from trainables.errors import InputError
from trainables.hardware.memory import PeakMemory
from trainables.methods.targets import target_names
from trainables.models.files import empty_model
from trainables.scoring.spec import MetricSpec, Objective
from trainables.training import checkpoints
from trainables.training.loop import run_trial, train
from trainables.training.schedules import rows_of_step
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache


@pytest.fixture
def job_with(tiny_model, tmp_path):
    return lambda **settings: make_job(tiny_model("llama"), tmp_path, **settings)


@pytest.mark.parametrize("lr", [1e30, 30])
def test_a_trial_that_blows_up_is_diverged_and_saves_nothing(job_with, lr):
    job = job_with(method="full", lr=lr, clip=None)
    *_, last = run_trial(job)
    assert last.status == "diverged"
    assert not (job.folder / "model").exists()


def test_a_trial_that_cannot_allocate_is_out_of_memory_and_the_worker_goes_on(job_with):
    cache = ModelCache()
    *_, last = run_trial(job_with(rank=10**13), cache)
    assert last.status == "out_of_memory"
    assert finish(job_with(), cache)[1] == finish(job_with())[1]


def test_a_trial_that_raises_is_failed_with_the_cause(job_with):
    *_, last = run_trial(job_with(backend="numpy:add"))
    assert last.status == "failed"
    assert "numpy:add" in last.error or "broadcast" in last.error


def test_a_changed_base_fails_the_trial(job_with):
    run = Trainer(job_with(quantization="nf4"), ModelCache())
    next(p for p in run.trial_model.model.parameters() if p.dtype == torch.uint8).data[0] ^= 1
    with pytest.raises(RuntimeError, match="base weights changed"):
        list(train(run))


def test_zero_steps_scores_the_untrained_model(job_with):
    job = job_with(steps=0)
    stock = transformers.AutoModelForCausalLM.from_pretrained(job.source.path)
    assert finish(job)[0].metrics["eval_loss"] == pytest.approx(stock_eval_loss(stock, job), rel=1e-5)


def test_a_finalist_records_what_it_takes_to_serve(job_with):
    job = job_with(steps=1).model_copy(update={"metrics": (MetricSpec(name="token_f1"),)})
    searched, timed = (
        finish(job.model_copy(update={"times_answers": on}))[0].metrics for on in (False, True)
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(job.source.path, dtype=torch.bfloat16)
    assert timed["serving_mb"] == sum(weight.nbytes for weight in stock.parameters()) / 2**20
    prompts = [len(question.prompt_ids) for question in job.open_data().questions("eval")]
    assert 1 < timed["eval_tokens_per_row"] - sum(prompts) / len(prompts) < 10  # an answer and its end
    assert (timed["answers_per_second"] > 0, "answers_per_second" in searched) == (True, False)


def test_evaluating_for_pruning_changes_no_loss(job_with):
    job = job_with(steps=12, dropout=0.1, quantization="nf4")
    by_answers = {
        "metrics": (MetricSpec(name="token_f1"),),
        "objective": Objective(metric="token_f1", direction="max"),
    }
    prunable = job.model_copy(update={"prunable": True, **by_answers})
    assert {record.step: record.rung for record in run_trial(prunable) if record.rung} == {4: 4, 8: 8}
    assert finish(prunable)[1] == finish(job)[1]


def test_ending_on_the_best_saves_and_reports_those_weights(job_with):
    # A rate that climbs all the way, until it does harm.
    job = job_with(method="full", steps=24, warmup=24, lr=0.3, eval_every=3, end_on="best")
    records = list(run_trial(job))
    curve = {p.step: p.metrics["eval_loss"] for r in records for p in r.points if "eval_loss" in p.metrics}
    best_step = min(curve, key=curve.get)
    assert best_step < 24
    assert (records[-1].metrics["best_step"], records[-1].metrics["eval_loss"]) == (
        best_step,
        curve[best_step],
    )
    saved = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "model")
    assert stock_eval_loss(saved, job) == pytest.approx(curve[best_step], rel=1e-4)


def test_a_run_extended_in_another_folder_still_ends_on_its_earlier_best(job_with):
    settings = {"method": "full", "warmup": 40, "eval_every": 50, "checkpoint_every": 50, "end_on": "best"}
    highest_loss = {"objective": Objective(direction="max")}  # so that training on is sure to do harm
    short = job_with(steps=4, **settings).model_copy(update=highest_loss)
    early, _ = finish(short)
    elsewhere = {"folder": short.folder / "on", "resume_from": checkpoints.checkpoint_path(short.folder, 4)}
    late, _ = finish(job_with(steps=40, **settings).model_copy(update=highest_loss | elsewhere))
    assert (late.metrics["best_step"], late.metrics["eval_loss"]) == (4, early.metrics["eval_loss"])


def test_an_error_in_the_last_evaluation_keeps_the_trained_weights(job_with):
    job = job_with()
    *_, last = run_trial(job.model_copy(update={"metrics": (MetricSpec(name="sql_execution"),)}))
    assert last.status == "failed"
    resumed, _ = finish(job.model_copy(update={"resume_from": checkpoints.checkpoint_path(job.folder, 8)}))
    assert resumed.metrics["eval_loss"] == finish(job)[0].metrics["eval_loss"]


def test_an_epoch_visits_each_row_once_in_an_order_of_its_own():
    epochs = [
        [row for step in steps for row in rows_of_step(step, 10, 4, 0)] for steps in ((1, 2, 3), (4, 5, 6))
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(("name", "spent"), [("tokens", "train_tokens"), ("flops", "train_flops")])
def test_a_budget_buys_the_same_work_at_any_batch_size(job_with, name, spent):
    budget = finish(job_with(steps=None, epochs=2))[0].metrics[spent]
    for batch_size in (2, 7):
        last, _ = finish(job_with(steps=None, batch_size=batch_size, **{name: budget}))
        assert last.metrics[spent] == budget


def test_only_the_last_two_checkpoints_are_kept(job_with):
    job = job_with(checkpoint_every=3)
    finish(job)
    assert list(map(checkpoints.step_of, checkpoints.saved_checkpoints(job.folder))) == [6, 8]


def test_a_checkpoint_cut_off_by_a_full_disk_leaves_the_last_one_usable(job_with):
    job = job_with(method="full", checkpoint_every=2)
    _, losses = finish(job.model_copy(update={"folder": job.folder.with_name("unbroken")}))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        for record in run_trial(job):
            if record.step == 4:
                resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert record.status == "failed"
    assert "File too large" in record.error
    (left,) = (job.folder / "checkpoints").iterdir()
    assert finish(job.model_copy(update={"resume_from": left}))[1] == {
        step: losses[step] for step in range(3, 9)
    }


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"format": 1, "weights": Trap()}, tmp_path / "step-1.pt", pickle_module=pickle)
    with pytest.raises(InputError, match="more than tensors"):
        checkpoints.read_state(tmp_path / "step-1.pt")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_other_settings_is_refused(job_with):
    job = job_with(checkpoint_every=4)
    finish(job)
    other = job_with(seed=3).model_copy(update={"resume_from": checkpoints.checkpoint_path(job.folder, 4)})
    with pytest.raises(InputError, match="seed 0, and this run has 3"):
        list(run_trial(other))


def test_a_peak_counts_what_was_freed_and_forgets_what_came_before():
    first = PeakMemory(torch.device("cpu")).restart()
    start = first.metrics()["peak_memory_mb"]
    block = torch.ones(200 * 2**18)
    first.sample()
    del block
    assert first.metrics()["peak_memory_mb"] - start == pytest.approx(200, abs=10)
    assert PeakMemory(torch.device("cpu")).restart().metrics()["peak_memory_mb"] == pytest.approx(
        start, abs=10
    )


def test_a_peak_leaves_out_what_the_process_held_before_the_trial(job_with):
    alone = finish(job_with())[0].metrics["peak_memory_mb"]
    held = torch.ones(400 * 2**18)
    assert finish(job_with())[0].metrics["peak_memory_mb"] - alone < held.nbytes / 2**20 / 3


@pytest.mark.parametrize(
    ("architecture", "targets", "expected"),
    [
        ("gpt2", "attention", {"attn.c_attn", "attn.c_proj"}),
        ("gpt2", "all-linear", {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}),
        ("qwen2", "attention", {f"self_attn.{name}_proj" for name in "qkvo"}),
        ("gemma2", ("q_proj", "mlp.up_proj"), {"self_attn.q_proj", "mlp.up_proj"}),
    ],
)
def test_targets_find_the_layers_of_each_architecture(tiny_model, architecture, targets, expected):
    names = target_names(empty_model(tiny_model(architecture)), targets)
    assert {".".join(name.split(".")[-2:]) for name in names} == expected
    assert len(names) == 2 * len(expected)


def test_no_pass_has_more_than_micro_batch_tokens_unless_one_row_does(tiny_model, tmp_path):
    trainer = started(make_job(tiny_model("llama"), tmp_path, batch_size=32, micro_batch_tokens=60))
    passes = trainer.next_micro_batches()
    assert sum(len(one.rows) for one in passes) == 32 > len(passes)
    assert all(len(one.ids) <= 60 or len(one.rows) == 1 for one in passes)
