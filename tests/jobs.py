"""Small intent data, and jobs on it, for tests of the loop and of whole sweeps."""

import csv
import random

import torch

from trainables.data.finetune.prepare import prepare_data
from trainables.data.spec import DataSpec
from trainables.settings import Settings
from trainables.training.job import Job
from trainables.training.loop import run_trial
from trainables.training.trainer import Trainer
from trainables.training.trial_model import ModelCache

TEMPLATES = {"prompt": "Request: {text}\nIntent:", "completion": " {label}"}
# Answers of unequal length, so that a mean over rows differs from a mean over tokens.
LABELS = {"parcel": "shipping", "money": "refund the order please", "card": "account help"}


def write_intents(path, rows=60, seed=0):
    chance = random.Random(seed)
    filler = ["where", "is", "my", "please", "help", "the", "a", "to", "zebra"]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for row in range(rows):
            word = list(LABELS)[row % len(LABELS)]
            writer.writerow(
                [" ".join([str(row), *chance.choices(filler, k=chance.randint(0, 9)), word]), LABELS[word]]
            )
    return path


def make_job(source, folder, **settings):
    folder.mkdir(exist_ok=True)
    spec = DataSpec(train=str(write_intents(folder / "intents.csv")), eval=0.2, **TEMPLATES)
    (tokens,) = prepare_data(spec, folder, [source], 64, prompts="shots" in settings)
    usual = {"steps": 8, "batch_size": 4, "max_length": 64, "precision": "fp32", "lr": 3e-3, "rank": 4}
    return Job(settings=Settings(**usual | settings), source=source, data_dir=tokens, folder=folder / "trial")


def finish(job, cache=None):
    """The last record, and the training losses by step."""
    records = list(run_trial(job, cache))
    assert records[-1].status == "finished", records[-1].error
    points = [point for record in records for point in record.points]
    return records[-1], {point.step: point.metrics["loss"] for point in points if "loss" in point.metrics}


def padded_batch(examples):
    """What a plain transformers loop feeds its model."""
    width = max(len(example.ids) for example in examples)
    ids, mask, labels = (torch.full((len(examples), width), fill) for fill in (0, 0, -100))
    for row, example in enumerate(examples):
        own = torch.tensor(example.ids)
        ids[row, : len(own)], mask[row, : len(own)] = own, 1
        labels[row, : len(own)] = own.where(torch.tensor(example.supervised), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def stock_eval_loss(model, job):
    with torch.no_grad():
        examples = list(job.open_data().scoring("eval", job.settings.max_length))
        return model.eval()(**padded_batch(examples)).loss.item()


def started(job):
    trainer = Trainer(job, ModelCache())
    for name, weight in trainer.weights().items():
        if "lora_B" in name:  # zero at first, which would leave A without a gradient
            weight.normal_(std=0.05, generator=torch.Generator().manual_seed(1))
    return trainer


def first_step(trainer):
    parts = trainer.next_micro_batches()
    targets = sum(len(part.targets) for part in parts)
    loss = sum(trainer.stepper.backward(part, targets) for part in parts)
    return loss, {name: parameter.grad for name, parameter in trainer.trial_model.trainable.items()}
