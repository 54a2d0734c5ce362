"""Each preference loss and its gradients, beside the real TRL's trainer on the same rows and weights."""

import copy

import datasets
import pytest
import torch

from tests.commands import ROOT
from tests.preference_jobs import preference_job
from tests.trainables.test_preference_losses import OPTIONS, moved_on, step_of


def in_rings(rows):
    """TRL mismatches each answer with the next prompt of its batch. In this order, that is as ours does."""
    by_answers = {}
    for row in rows:
        by_answers.setdefault(tuple(map(answer_ids, row.mismatched)), []).append(row)
    assert len(by_answers) == len(rows), "the rows' answers tell them apart"
    ring = [rows[0]]
    while len(ring) < len(rows):
        ring += by_answers[tuple(map(answer_ids, ring[-1].answers))]
    return ring


def answer_ids(example):
    return tuple(example.ids[example.supervised].tolist())


@pytest.mark.parametrize("loss", ["dpo", "orpo", "simpo", "kto", "sft"])
def test_loss_and_gradients_are_trls(tiny_model, tmp_path, monkeypatch, loss):
    monkeypatch.syspath_prepend(ROOT / ".venv" / "bench-peers")
    import trl
    from trl.experimental import cpo, orpo

    settings = OPTIONS | {"method": "full", "batch_size": 12, "train_rows": 12, "micro_batch_size": 5}
    job = preference_job(tiny_model("llama"), tmp_path, loss=loss, **settings)
    trainer, _ = moved_on(job)
    ours, gradients, rows = step_of(trainer)

    tokenizer = job.source.tokenizer()
    reference = type(trainer.trial_model.model).from_pretrained(job.source.path)
    model = copy.deepcopy(reference)
    model.load_state_dict(trainer.trial_model.model.state_dict())

    def text(row, example):
        prompt, answer = example.ids[: row.prompt_length], example.ids[row.prompt_length :]
        return [tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, answer)]

    if loss in ("kto", "sft"):
        rows = in_rings(rows) if loss == "kto" else rows
        answers = [
            (*text(row, row.answers[side]), not side) for side in range(len(rows[0].answers)) for row in rows
        ]
        table = [
            {"prompt": p, "completion": a} | ({"label": good} if loss == "kto" else {})
            for p, a, good in answers
        ]
    else:
        table = [
            dict(
                zip(
                    ("prompt", "chosen", "rejected"),
                    (*text(row, row.chosen), text(row, row.rejected)[1]),
                    strict=True,
                )
            )
            for row in rows
        ]
    beta, weights = {"beta": OPTIONS["beta"]}, {name: OPTIONS[name] for name in OPTIONS if "weight" in name}
    kind, config, options = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig, beta),
        "kto": (trl.KTOTrainer, trl.KTOConfig, beta | weights),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, beta),
        "simpo": (
            cpo.CPOTrainer,
            cpo.CPOConfig,
            beta | {"loss_type": "simpo", "cpo_alpha": 0.0, "simpo_gamma": OPTIONS["simpo_gamma"]},
        ),
        "sft": (trl.SFTTrainer, trl.SFTConfig, {}),
    }[loss]
    arguments = config(
        tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        per_device_train_batch_size=len(table),
        **options,
    )
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda rows, seed: rows)
    theirs = kind(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(table),
        processing_class=tokenizer,
        **{"ref_model": reference} if loss in ("dpo", "kto") else {},
    )
    (batch,) = theirs.get_train_dataloader()
    expected = theirs.compute_loss(model.train(), batch)
    expected.backward()
    wanted = {name: weight.grad for name, weight in model.named_parameters()}
    largest = max(gradient.abs().max() for gradient in wanted.values()).item()
    error = max((gradients[name] - wanted[name]).abs().max() for name in wanted) / largest
    print(
        f"{loss}: TRL {expected.item():.6f}, Sweepwright {ours.item():.6f}; gradients differ by {error:.0e}"
    )
    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradients, wanted, rtol=0, atol=1e-4 * largest)
    assert loss != "kto" or theirs._metrics["train"]["kl"][0] > 0.1
