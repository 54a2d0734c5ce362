"""A trial's gradients, answers and export, against stock transformers and peft."""

import traceback
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from trainables.data.examples import Example
from trainables.data.preference.store import Preference
from trainables.faults import is_wait_for_gpu
from trainables.gpu_check.outcome import Figures, require
from trainables.gpu_check.rig import finished
from trainables.hardware.devices import CPU, DTYPES, autocast
from trainables.losses.simpo import SIMPO
from trainables.methods import METHODS
from trainables.models import reloading
from trainables.models.adapters import with_adapter
from trainables.models.families import family_of
from trainables.models.merging import whole_for_merging
from trainables.models.quantization.base import dequantized
from trainables.models.quantization.spec import Quantization
from trainables.models.reference_pass import mean_loss, token_losses
from trainables.scoring.spec import MetricSpec
from trainables.settings import Settings
from trainables.training.job import Job
from trainables.training.trainer import Trainer
from trainables.training.trial_files import read_scores
from trainables.training.trial_model import ModelCache

# An error may be this large, or three times what the plain loop makes in the same precision.
_TOLERATED = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 2e-2}
_INT8_TOLERATED = 0.1  # it rounds activations too
_LOSS_SCALE = 256.0  # keeps small fp16 gradients from vanishing; the scaler's own start overflows
_NEAR_TIE = 0.3  # in deviations of the logits. A token picked at random is over 3 behind


def gradients_agree(job: Job, *, may_wait: bool, replayed: bool = False) -> Figures:
    """With a padded loop in exact fp32 on the CPU. Then, whether a step waits for the GPU."""
    trainer = Trainer(
        job.model_copy(update={"settings": job.settings.model_copy(update={"steps": 3})}), ModelCache()
    )
    updater, chance = trainer.stepper.updater, torch.Generator().manual_seed(0)
    updater.scaler = torch.amp.GradScaler(
        job.device, init_scale=_LOSS_SCALE, enabled=updater.scaler.is_enabled()
    )
    for name, weight in trainer.weights().items():
        if "lora_B" in name:  # zero at first, which would leave A without a gradient
            weight.copy_(0.02 * torch.randn(weight.shape, generator=chance))
    if replayed:
        _record_on_other_rows(trainer)
    loss = trainer.stepper.gradients(trainer.next_micro_batches())
    ours = _flat(loss, trainer.trial_model.trainable, updater.scaler.get_scale())
    plain = _plain_gradients(trainer, trainer.device, DTYPES[job.settings.precision])
    torch.set_float32_matmul_precision("highest")
    exact = _plain_gradients(trainer, CPU, torch.float32)

    figures: Figures = {}
    for name, own, theirs, wanted in zip(("loss", "gradient"), ours, plain, exact, strict=True):
        error, plain_error = (float((found - wanted).norm() / wanted.norm()) for found in (own, theirs))
        figures |= {f"{name} error": error, f"plain loop's {name} error": plain_error}
        require(error <= max(_tolerance(job.settings), 3 * plain_error), f"the {name} is wrong", figures)
    if job.device == "cuda":
        figures["waits for the GPU"] = waits = _waits(trainer)
        require(may_wait or waits == "no", "a step stalls the GPU's queue", figures)
    return figures


def _record_on_other_rows(trainer: Trainer) -> None:
    """As many tokens as the trial's rows, so that those are computed by the same recording."""
    stepper, others = trainer.stepper, [Example(row.ids[::-1], row.supervised) for row in trainer.rows][::-1]
    stepper.replay_passes()
    for _ in range(2):
        stepper.gradients(stepper.micro_batches(others))
    trainer.trial_model.model.zero_grad(set_to_none=False)


def _tolerance(settings: Settings) -> float:
    return _INT8_TOLERATED if settings.quantization == "int8" else _TOLERATED[settings.precision]


def _flat(loss: Tensor, learning: dict[str, Any], scale: float) -> tuple[Tensor, Tensor]:
    gradient = torch.cat([learning[name].grad.flatten() for name in sorted(learning)])
    return loss.detach().cpu().double(), gradient.cpu().double() / scale


def _plain_gradients(trainer: Trainer, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    settings, method, source = trainer.settings, trainer.trial_model.method, trainer.job.source
    assert source is not None
    stored = DTYPES[settings.precision if method.is_adapter else settings.weight_precision or "fp32"]
    model = dequantized(source, Quantization.of(settings), stored)
    model = model.to(dtype if method.is_adapter else torch.float32)
    if family_of(model).caps_scores:
        model.set_attn_implementation("eager")  # the default one ignores the cap
    if adapter := method.peft_config(settings, model, Path()):
        with_adapter(model, adapter)
    model.load_state_dict({name: weight.cpu() for name, weight in trainer.weights().items()}, strict=False)
    model.to(device).train()

    with autocast(device, dtype):
        rows = list(trainer.rows)
        loss = _simpo_loss(model, rows, settings) if settings.loss else model(**_padded(rows, device)).loss
    (loss * _LOSS_SCALE).backward()
    return _flat(loss, {name: model.get_parameter(name) for name in trainer.weights()}, _LOSS_SCALE)


def _padded(rows: list[Example], device: torch.device) -> dict[str, Any]:
    def padded(arrays: list[Any], fill: int) -> Tensor:
        return pad_sequence(list(map(torch.tensor, arrays)), True, fill).to(device)

    return {
        "input_ids": padded([row.ids for row in rows], 0),
        "attention_mask": padded([np.ones_like(row.ids) for row in rows], 0),
        "labels": padded([np.where(row.supervised, row.ids, -100) for row in rows], -100),
        "use_cache": False,
    }


def _simpo_loss(model: Any, pairs: list[Preference], settings: Settings) -> Tensor:
    """The other preference losses take the same passes, and differ only in a formula on their results."""
    losses = [model(**_padded([answer], model.device)).loss for pair in pairs for answer in pair.answers]
    chosen, rejected = torch.stack(losses).view(-1, 2).T
    return -logsigmoid(SIMPO.beta_of(settings) * (rejected - chosen) - settings.simpo_gamma).mean()


def _waits(trainer: Trainer) -> str:
    trainer.take_step()  # the first makes the optimizer's state
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.take_step()
    except RuntimeError as error:
        if not is_wait_for_gpu(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"in {Path(place.filename).name}, line {place.lineno}"
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return "no"


@torch.no_grad()
def _behind_likeliest(model: Any, prompt: list[int], answer: list[int]) -> list[float]:
    logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    gaps: list[float] = ((logits.amax(-1) - logits[range(len(answer)), answer]) / logits.std(-1)).tolist()
    return gaps


def answers_and_export_agree(job: Job) -> Figures:
    """Each token of a trial's answers is the saved model's likeliest, and its export has the trial's loss."""
    update = {"metrics": (MetricSpec(name="token_f1"),), "max_new_tokens": 8, "saves_model": True}
    record, _ = finished(job := job.model_copy(update=update))
    assert job.source is not None
    saved, method, data = job.folder / "model", METHODS[job.settings.method], job.open_data()
    model = (
        whole_for_merging(saved, job.source)
        if method.is_adapter
        else reloading.as_trained(saved, None, CPU).float()
    )
    scores, tokenizer = read_scores(job.folder, "eval"), job.source.tokenizer()
    assert scores is not None
    gaps = [
        gap
        for asked, given in zip(data.questions("eval"), scores.predictions, strict=True)
        for gap in _behind_likeliest(model, asked.prompt_ids, tokenizer.encode(given.prediction))
    ]
    figures: Figures = {"tokens": len(gaps), "furthest behind the likeliest": max(gaps)}
    require(max(gaps) <= _NEAR_TIE, "an answer is not the greedy one", figures)
    if method.is_adapter:
        method.save_merged(saved, job.source, saved)
        (saved / "adapter_config.json").unlink()
    examples = data.scoring("eval", job.settings.max_length)
    exported = mean_loss(token_losses(reloading.stock_model(saved, False), examples), examples)
    figures["export's loss error"] = error = abs(exported / record.metrics["eval_loss"] - 1)
    return require(error <= 0.01, "the merged model is not the trial's", figures)
