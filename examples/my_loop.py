"""Training code of one's own: transformers' `Trainer`, with or without LoRA. own-trainer.yaml names it."""

import csv
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import transformers


def train(settings: dict[str, Any], report: Callable[..., None]) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype="float32")
    if settings["method"] == "lora":
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings["rank"],
            lora_alpha=settings["alpha"],
            target_modules="all-linear",
        )
        model = peft.get_peft_model(model, lora)

    with Path(settings["data"]["train"]).open(newline="", encoding="utf-8") as file:
        rows = [tokenized(row, tokenizer, settings["max_length"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)  # not the trial's seed: every trial is scored on the same rows
    held_out = round(settings["options"]["eval_share"] * len(rows))

    class Reporting(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            # This raises when the trial is pruned, which ends `trainer.train()`.
            report(state.global_step, **{name: logs[name] for name in ("loss", "eval_loss") if name in logs})

    arguments = transformers.TrainingArguments(
        settings["output_dir"],
        learning_rate=settings["lr"],
        max_steps=settings["steps"],
        per_device_train_batch_size=settings["batch_size"],
        seed=settings["seed"],
        use_cpu=settings["device"] == "cpu",
        bf16=settings["precision"] == "bf16",
        fp16=settings["precision"] == "fp16",
        eval_strategy="steps",
        eval_steps=settings["eval_every"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        callbacks=[Reporting()],
    )
    trainer.train()
    return {"eval_loss": trainer.evaluate()["eval_loss"]}


def tokenized(row: dict[str, str], tokenizer: Any, max_length: int) -> dict[str, list[int]]:
    prompt = tokenizer.encode(f"Request: {row['text']}\nIntent:")
    answer = tokenizer.encode(f" {row['category']}{tokenizer.eos_token}", add_special_tokens=False)
    return {
        "input_ids": (prompt + answer)[:max_length],
        "labels": ([-100] * len(prompt) + answer)[:max_length],
    }
