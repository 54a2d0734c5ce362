"""An online method from its own library: TRL's GRPO, rewarded for naming an intent. grpo.yaml names it."""

import csv
import difflib
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl

PROMPT = "Is this request about shipping, refund or account?\nRequest: {text}\nIntent:"


def closeness(completions: list[str], category: list[str], **_: Any) -> list[float]:
    """With partial credit: if all of a prompt's answers score 0, GRPO learns nothing from it."""
    return [
        difflib.SequenceMatcher(None, answer.strip().lower(), right).ratio()
        for answer, right in zip(completions, category, strict=True)
    ]


def train(settings: dict[str, Any], report: Callable[..., None]) -> dict[str, float]:
    options = settings["options"]
    with Path(settings["data"]["train"]).open(newline="", encoding="utf-8") as file:
        rows = [{"prompt": PROMPT.format(**row), "category": row["category"]} for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)  # not the trial's seed: every trial is scored on the same rows

    class Reporting(transformers.TrainerCallback):  # type: ignore[misc]
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            # GRPO's loss says nothing about quality, so trials are pruned and ranked by the held-out reward.
            if "eval_reward" in logs:
                report(state.global_step, reward=logs["eval_reward"])

    arguments = trl.GRPOConfig(
        settings["output_dir"],
        learning_rate=settings["lr"],
        beta=options["kl"],
        max_steps=settings["steps"],
        per_device_train_batch_size=settings["batch_size"],
        per_device_eval_batch_size=settings["batch_size"],
        num_generations=options["generations"],
        max_completion_length=options["answer_tokens"],
        seed=settings["seed"],
        use_cpu=settings["device"] == "cpu",
        bf16=settings["precision"] == "bf16",
        fp16=settings["precision"] == "fp16",
        gradient_checkpointing=settings["gradient_checkpointing"],
        eval_strategy="steps",
        eval_steps=settings["eval_every"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        settings["model"],
        reward_funcs=closeness,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows[options["eval_rows"] :]),
        eval_dataset=datasets.Dataset.from_list(rows[: options["eval_rows"]]),
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings["rank"],
            lora_alpha=settings["alpha"],
            target_modules="all-linear",
        ),
        callbacks=[Reporting()],
    )
    trainer.train()
    trainer.save_model()
    trainer.evaluate()
    return {"reward": trainer.state.log_history[-1]["eval_reward"]}
