"""Preference losses and metrics, against the papers' formulas on a stock model. tests/peers has TRL."""

import copy
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch.nn.functional import logsigmoid

from sweeps.config.rules import SettingRules
from tests.jobs import finish, padded_batch
from tests.preference_jobs import preference_job
from tests.trainables.test_contract import TRAINING
from trainables.errors import InputError
from trainables.estimates.model_shape import ModelShape
from trainables.estimates.workload import Workload
from trainables.losses import PREFERENCE_LOSSES
from trainables.models.files import empty_model
from trainables.runners.record_queue import RecordQueue
from trainables.runners.staging import run_job
from trainables.scoring.ranking import linearised_auc
from trainables.settings import Settings
from trainables.storage.cache import cache_root
from trainables.training import loop
from trainables.training.checkpoints import checkpoint_path
from trainables.training.process_group import ProcessGroup
from trainables.training.shared_start import SharedStart
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache

OPTIONS = {"beta": 0.3, "simpo_gamma": 0.7, "desirable_weight": 1.5, "undesirable_weight": 0.8}


def stock(model, examples):
    """For each example: its answer's log-probability and tokens, and the same with its prompt."""
    batch = padded_batch(examples)
    labels, ids = batch.pop("labels")[:, 1:], batch["input_ids"][:, 1:]
    logps = model(**batch).logits[:, :-1].log_softmax(-1).gather(2, ids[..., None])[..., 0]
    masks = labels != -100, batch["attention_mask"][:, 1:]
    return [found for mask in masks for found in ((logps * mask).sum(1), mask.sum(1))]


def papers_loss(name, model, reference, rows):
    beta = OPTIONS["beta"]
    sides = [[getattr(row, side) for row in rows if getattr(row, side)] for side in ("chosen", "rejected")]
    won, won_tokens, whole, whole_tokens = stock(model, sides[0])
    if name == "sft":
        return -won.sum() / won_tokens.sum()
    lost, lost_tokens, _, _ = stock(model, sides[1])
    gain, other_gain = won - stock(reference, sides[0])[0], lost - stock(reference, sides[1])[0]
    if name == "dpo":
        return -logsigmoid(beta * (gain - other_gain)).mean()
    if name == "simpo":
        return -logsigmoid(beta * (won / won_tokens - lost / lost_tokens) - 0.7).mean()
    if name in ("orpo", "orpo_completion"):
        p, q = (won / won_tokens).exp(), (lost / lost_tokens).exp()
        odds_ratio = p / (1 - p) / (q / (1 - q))
        supervised = -whole.sum() / whole_tokens.sum() if name == "orpo" else -p.log().mean()
        return supervised - beta * odds_ratio.log().sigmoid().log().mean()
    mismatched = [answer for row in rows for answer in row.mismatched]
    kl = (stock(model, mismatched)[0] - stock(reference, mismatched)[0]).mean().item()
    assert kl > 0.1, "or the test would not see it"
    values = [1.5 - 1.5 * (beta * (gain - kl)).sigmoid(), 0.8 - 0.8 * (beta * (kl - other_gain)).sigmoid()]
    return torch.cat(values).mean()


def moved_on(job):
    """A trainer whose model has come to like every answer more, and the model as it began."""
    trainer = Trainer(job, ModelCache())
    model = trainer.trial_model.model
    reference = copy.deepcopy(model).requires_grad_(False)
    rows = job.open_data().preferences("train", 64)
    optimizer = torch.optim.Adam(trainer.trial_model.trainable.values(), lr=2e-3)
    for _ in range(2):
        model(**padded_batch([answer for row in rows for answer in row.answers])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return trainer, reference


def step_of(trainer):
    parts = trainer.next_micro_batches()
    loss = trainer.stepper.gradients(parts)
    gradients = {name: weight.grad for name, weight in trainer.trial_model.trainable.items()}
    trainer.trial_model.model.zero_grad()
    return loss, gradients, [row for part in parts for row in part.rows]


@pytest.mark.parametrize(
    ("loss", "architecture", "settings"),
    [
        *((loss, "llama", {"micro_batch_size": 2}) for loss in PREFERENCE_LOSSES),
        *((loss, "gpt2", {"method": "full"}) for loss in ("orpo", "kto")),
        ("kto", "llama", {"micro_batch_size": 1, "labelled": True}),
        ("sft", "llama", {"labelled": True}),
        ("dpo", "gemma2", {"method": "full", "gradient_checkpointing": True, "micro_batch_size": 3}),
        ("orpo", "cohere", {"method": "full"}),
    ],
    ids=str,
)
def test_loss_and_gradients_are_the_papers_however_the_batch_is_split(
    tiny_model, tmp_path, loss, architecture, settings
):
    job = preference_job(tiny_model(architecture), tmp_path, loss=loss, **OPTIONS, **settings)
    trainer, reference = moved_on(job)
    ours, gradients, rows = step_of(trainer)
    expected = papers_loss(loss, trainer.trial_model.model, reference, rows)
    expected.backward()
    assert len(rows) == 5
    assert ours.item() == pytest.approx(expected.item(), rel=1e-4)
    theirs = {name: weight.grad for name, weight in trainer.trial_model.trainable.items()}
    largest = max(gradient.abs().max().item() for gradient in theirs.values())
    torch.testing.assert_close(gradients, theirs, rtol=1e-3, atol=1e-4 * largest)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_head_that_learns_gets_its_gradient_in_16_bits(tiny_model, tmp_path, precision):
    found = []
    for held in ("fp32", precision):
        job = preference_job(tiny_model("llama"), tmp_path, method="full", precision=held)
        trainer = Trainer(job, ModelCache())
        trainer.stepper.updater.scaler = torch.amp.GradScaler("cpu", 1024, enabled=held == "fp16")
        gradient = step_of(trainer)[1]["lm_head.weight"]
        found.append(gradient / trainer.stepper.updater.scaler.get_scale())
    assert (found[1] - found[0]).norm() < 0.03 * found[0].norm()


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": method, "lr": 0.01 if method == "ia3" else 1e-4} for method in TRAINING),
        *({"quantization": name} for name in ("nf4", "fp4", "int8", "figquant")),
        {"method": "pissa", "seed": 1},
        {"adapter_dropout": 0.5},
    ],
    ids=str,
)
def test_dpo_starts_at_ln_2_and_learns(tiny_model, tmp_path, settings):
    """In bf16 and with a large beta, so that another trial's rounding would show."""
    usual = {"precision": "bf16", "beta": 5.0, "batch_size": 24, "steps": 2, "lr": 1e-4}
    _, losses = finish(preference_job(tiny_model("gpt2"), tmp_path, **usual | settings))
    is_int8 = settings.get("quantization") == "int8"  # whose outliers depend on the other rows of a pass
    assert losses[1] == pytest.approx(math.log(2), abs=1e-2 if is_int8 else 1e-4)
    assert losses[2] < losses[1]


def test_a_pairs_prompt_goes_through_the_model_once(tiny_model, tmp_path):
    trainer = Trainer(preference_job(tiny_model("llama"), tmp_path, batch_size=1), ModelCache())
    seen = []
    trainer.trial_model.model.get_input_embeddings().register_forward_pre_hook(lambda _, a: seen.append(a[0]))
    (row,) = step_of(trainer)[2]
    assert (
        sum(ids.numel() for ids in seen) <= sum(len(one.ids) - 1 for one in row.answers) - row.prompt_length
    )


def test_trials_share_the_reference_unless_the_weights_differ(tiny_model, tmp_path):
    source = tiny_model("llama")
    source = source.model_copy(update={"path": shutil.copytree(source.path, tmp_path / "model")})
    (source.path / "own.py").write_text(f"# {tmp_path}")

    def computes(**settings):
        job = preference_job(source, tmp_path, steps=5, **settings)
        return Trainer(job, ModelCache()).costs()["reference_seconds"] > 0

    before = set(cache_root().glob("reference-*/*/*.json"))
    assert computes()
    assert not computes(method="ia3", seed=3, beta=0.4, micro_batch_size=1)
    assert not computes(loss="simpo", method="full")
    for path in set(cache_root().glob("reference-*/*/*.json")) - before:
        path.write_text('{"format": 1, "val')
    assert computes()
    assert computes(quantization="nf4")
    (source.path / "own.py").write_text(f"# {tmp_path}, changed")
    assert computes()


def test_trials_at_once_compute_each_row_once_and_go_on_after_a_failure(tiny_model, tmp_path, monkeypatch):
    job = preference_job(tiny_model("llama"), tmp_path)
    monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / "cache"))
    keys, computed = [[str(row)] for row in range(1000)], []

    def values(fails_after=math.inf):
        def compute(places):
            if len(computed) > fails_after:
                raise MemoryError
            computed.extend(places)
            return places

        return SharedStart(job, job.open_data(), ProcessGroup())(keys, compute)

    with pytest.raises(MemoryError):
        values(fails_after=0)
    with ThreadPoolExecutor(3) as threads:
        found = [future.result() for future in [threads.submit(values) for _ in range(3)]]
    assert sorted(computed) == list(range(1000))
    assert found == [{str(row): row for row in range(1000)}] * 3


def test_trials_at_once_divide_the_rows(tiny_model, tmp_path, monkeypatch):
    job = preference_job(tiny_model("llama"), tmp_path)
    monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / "cache"))
    both_computing = Barrier(2, timeout=60)

    def values(own):
        def compute(places):
            both_computing.wait()
            return [own] * 2 * len(places)

        keys = [[str(row), "in every row"] for row in range(16)]
        return SharedStart(job, job.open_data(), ProcessGroup())(keys, compute)

    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(values, (1, 2))
    assert one == other
    assert sorted(one[str(row)] for row in range(16)) == [1] * 8 + [2] * 8


@pytest.mark.parametrize("order", ["save_and_stop", "stop"])
def test_a_trial_tells_of_its_reference_and_can_be_stopped_there(tiny_model, tmp_path, monkeypatch, order):
    job = preference_job(tiny_model("llama"), tmp_path, steps=5)
    monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loop, "RECORD_SECONDS", 0)

    def run(outbox):
        run_job(job, outbox)
        return outbox.take()

    early = RecordQueue(job)
    early.before_put = (
        early.save_and_stop if order == "save_and_stop" else lambda: setattr(early, "stopped", True)
    )
    told, *rest = run(early)
    assert (told.reference_rows, told.total_steps) == (8, None)
    assert [record.interrupted for record in rest] == ["time_limit"] * (order == "save_and_stop")

    later = run(RecordQueue(job))
    assert [record.reference_rows for record in later[:5]] == [16, 24, 32, 40, None]  # 24 train and 16 eval
    assert later[-1].status == "finished"


@pytest.mark.parametrize(("loss", "method"), [("kto", "full"), ("dpo", "pissa")])
def test_a_trial_resumes_on_a_machine_that_has_no_reference(tiny_model, tmp_path, monkeypatch, loss, method):
    job = preference_job(tiny_model("llama"), tmp_path, loss=loss, method=method, steps=7, checkpoint_every=4)
    whole, losses = finish(job)
    monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / "cache"))
    smaller = job.settings.model_copy(update={"micro_batch_size": 1})
    resumed, later = finish(
        job.model_copy(update={"resume_from": checkpoint_path(job.folder, 4), "settings": smaller})
    )
    assert later == pytest.approx({step: losses[step] for step in (5, 6, 7)}, rel=1e-3)
    assert resumed.metrics["reference_drift"] == pytest.approx(whole.metrics["reference_drift"], rel=1e-3)


@pytest.mark.parametrize(("loss", "labelled"), [("dpo", False), ("orpo", False), ("sft", True)])
def test_held_out_scores_are_those_of_a_stock_model(tiny_model, tmp_path, loss, labelled):
    job = preference_job(tiny_model("llama"), tmp_path, labelled, loss=loss, **OPTIONS)
    trainer, reference = moved_on(job)
    model, rows = trainer.trial_model.model, list(job.open_data().preferences("eval", 64))
    ours = trainer.evaluator.summary(trainer.evaluator.scores("eval", ()), "eval")
    answers = [answer for row in rows for answer in row.answers]
    labels = torch.tensor([answer is row.chosen for row in rows for answer in row.answers])
    with torch.no_grad():
        (logps, tokens, _, _), before = stock(model, answers), stock(reference, answers)[0]
        own_loss = papers_loss(loss, model, reference, rows)

    def ranked(scores):
        return (
            roc_auc_score(labels, scores) if labelled else (scores[labels] > scores[~labels]).float().mean()
        )

    expected = {
        "eval_loss": own_loss,
        "preference_accuracy": ranked(logps / tokens),
        "sum_accuracy": ranked(logps),
        "reward_accuracy": ranked(logps - before),
        "eval_chosen_loss": -logps[labels].sum() / tokens[labels].sum(),
        "reference_drift": (logps - before).abs().sum() / tokens.sum(),
    }
    assert ours == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-4)


def test_the_untrained_model_ties_with_its_reference(tiny_model, tmp_path):
    scores = finish(preference_job(tiny_model("llama"), tmp_path, steps=0))[0].metrics
    assert (scores["reward_accuracy"], scores["reference_drift"]) == (0.5, 0)
    assert scores["eval_loss"] == pytest.approx(math.log(2))


def test_the_change_in_length_is_that_of_stock_greedy_answers(tiny_model, tmp_path):
    job = preference_job(tiny_model("llama"), tmp_path, loss="sft", method="full", steps=20, lr=0.01)
    trainer = Trainer(job.model_copy(update={"measures_lengths": True}), ModelCache())
    while trainer.step < trainer.total_steps:
        trainer.take_step()
    changes = trainer.evaluator.scores("eval", ()).rows["length_change"].totals
    data, tokenizer = job.open_data(), job.source.tokenizer()
    most = int(1.25 * max(one.supervised.sum() for one in data.scoring("eval", 64))) + 1

    def length(model, prompt):
        ids = model.eval().generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=most)[0]
        return len(tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True))

    models = trainer.trial_model.model, transformers.AutoModelForCausalLM.from_pretrained(job.source.path)
    prompts = [question.prompt_ids for question in data.questions("eval")]
    assert changes == [length(models[0], ids) - length(models[1], ids) for ids in prompts]
    assert any(changes)


def test_the_rows_of_an_area_under_the_curve_give_its_spread():
    chance, labels = np.random.default_rng(0), np.arange(120) < 30
    samples = (chance.normal(size=(1000, 120)) + labels).round()  # with ties
    rows = np.array([linearised_auc(scores, labels) for scores in samples])
    assert rows[0].mean() == pytest.approx(roc_auc_score(labels, samples[0]))
    assert (rows.std(axis=1, ddof=1) / 120**0.5).mean() == pytest.approx(rows.mean(axis=1).std(), rel=0.08)


def test_a_mismatched_answer_is_another_rows_behind_this_rows_prompt(tiny_model, tmp_path):
    rows = Trainer(preference_job(tiny_model("llama"), tmp_path, loss="kto"), ModelCache()).rows

    def texts(examples):
        return [one.ids[one.supervised].tolist() for one in examples]

    for row in rows:
        prompt = row.chosen.ids[: row.prompt_length].tolist()
        assert [one.ids[~one.supervised].tolist() for one in row.mismatched] == [prompt, prompt]
        assert texts(row.mismatched) != texts(row.answers)
    assert sorted(texts(row.mismatched) for row in rows) == sorted(texts(row.answers) for row in rows)


def test_a_loss_of_pairs_refuses_labelled_answers(tiny_model, tmp_path):
    with pytest.raises(InputError, match="Set loss to kto or sft"):
        Trainer(preference_job(tiny_model("llama"), tmp_path, labelled=True), ModelCache())


@pytest.mark.parametrize("loss", PREFERENCE_LOSSES.values(), ids=list(PREFERENCE_LOSSES))
def test_a_loss_has_a_prior_and_its_work_is_predicted(tiny_model, tmp_path, loss):
    rules, chosen = SettingRules("preference"), {"method": "lora", "loss": loss.name}
    preset = rules.preset(chosen)
    assert set(preset.searched) == {"lr", "rank"} | loss.uses & {"beta"}
    assert all(preset.known_good[name] in searched for name, searched in preset.searched.items())
    assert (
        {name for name in OPTIONS if rules.applies(name, chosen)} == loss.uses <= set(Settings.model_fields)
    )

    job = preference_job(tiny_model("llama"), tmp_path, not loss.needs_pairs, loss=loss.name, steps=None)
    work = Workload(job.settings, ModelShape.of(empty_model(job.source)), job.open_data().sizes(64))
    last = finish(job)[0]
    assert work.steps == last.step
    share = 0.1 if loss.reads_rejected else 0.25  # the lengths are those of both sides together
    assert work.tokens * work.flops_per_token() == pytest.approx(last.metrics["train_flops"], rel=share)
