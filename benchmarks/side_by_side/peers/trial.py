"""One trial with a trainer of TRL's, at the fastest settings that were found for it."""

import ctypes
import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback


class Following:
    """Notes the losses, and takes each step's rate from the plan: transformers would start at zero."""

    def __init__(self, rates: list[float], **arguments) -> None:
        super().__init__(**arguments)
        self.remove_callback(PrinterCallback)
        self.rates, self.losses = rates, [0.0] * len(rates)

    def create_scheduler(self, num_training_steps, optimizer=None):
        factors = [*self.rates, 0.0]
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: factors[step])
        return self.lr_scheduler

    def training_step(self, *arguments, **keywords):
        loss = super().training_step(*arguments, **keywords)
        self.losses[self.state.global_step] += loss.item()
        return loss


def model_for(plan: dict, trial: dict) -> torch.nn.Module:
    torch.set_num_threads(1)
    bf16, adapted = trial["precision"] == "bf16", trial["method"] == "lora"
    # A frozen base is faster in bf16 than under autocast alone. Weights that learn stay in fp32.
    dtype = torch.bfloat16 if bf16 and adapted else torch.float32
    model = AutoModelForCausalLM.from_pretrained(plan["model"], dtype=dtype)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and "dropout" in trial:
            module.p = trial["dropout"]
    torch.manual_seed(trial["seed"])
    if adapted:
        adapter = LoraConfig(
            task_type="CAUSAL_LM",
            r=trial["rank"],
            lora_alpha=trial["alpha"],
            lora_dropout=trial["adapter_dropout"],
            target_modules=plan["targets"],
        )
        model = get_peft_model(model, adapter)
    return model


def arguments_for(plan: dict, trial: dict, folder: str) -> dict:
    rows = min(plan["rows_a_pass"], trial["batch_size"])
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": trial["precision"] == "bf16",
        "pad_to_multiple_of": None,
        "gradient_checkpointing": False,
        "max_length": None,
        "train_sampling_strategy": "sequential",  # the plan lists the rows in the product's order
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "gradient_accumulation_steps": trial["batch_size"] // rows,
        "max_steps": len(plan["rates"]),
        "optim": "adamw_torch_fused",
        "learning_rate": trial["lr"],
        "weight_decay": trial["weight_decay"],
        "adam_beta1": trial["betas"][0],
        "adam_beta2": trial["betas"][1],
        "max_grad_norm": trial["clip"],
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def run_trial(trainer_for: Callable, plan: dict, trial: dict) -> dict:
    """The same fields as `tools.product_trials` gives."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(plan, trial, folder)
        if len(plan["trials"]) == 1:
            _reset_peak_memory()
        started = time.time()
        trainer.train()
        trained = time.time()
        eval_loss = trainer.eval_loss()
    return {
        "method": trial["method"],
        "lr": trial["lr"],
        "beta": trial.get("beta"),
        "losses": trainer.losses,
        "eval_loss": eval_loss,
        "train_seconds": trained - started,
        "began_at": started,
        "trained_at": trained,
        "scored_at": time.time(),
    }


def _reset_peak_memory() -> None:
    """As the product does once its model is ready."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
