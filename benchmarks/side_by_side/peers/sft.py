"""One trial with TRL's SFTTrainer, at the fastest settings that were found for it."""

import ctypes
import gc
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import SFTConfig, SFTTrainer


class Trainer(SFTTrainer):
    """Notes the losses, and takes each step's rate from the plan: transformers would start at zero."""

    def __init__(self, rates: list[float], **arguments) -> None:
        super().__init__(**arguments)
        self.remove_callback(PrinterCallback)
        self.rates, self.losses, self.scored = rates, [0.0] * len(rates), []

    def create_scheduler(self, num_training_steps, optimizer=None):
        factors = [*self.rates, 0.0]
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: factors[step])
        return self.lr_scheduler

    def training_step(self, *arguments, **keywords):
        loss = super().training_step(*arguments, **keywords)
        self.losses[self.state.global_step] += loss.item()
        return loss

    def prediction_step(self, model, inputs, *arguments, **keywords):
        found = super().prediction_step(model, inputs, *arguments, **keywords)
        self.scored.append((found[0].item(), int((inputs["labels"] != -100).sum())))
        return found

    def eval_loss(self) -> float:
        """The mean over tokens. The trainer's own figure is a mean of its batches' means."""
        self.scored = []
        self.evaluate()
        return sum(loss * tokens for loss, tokens in self.scored) / sum(tokens for _, tokens in self.scored)


def trainer_for(plan: dict, trial: dict, folder: str, report_to: str = "none") -> Trainer:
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
    rows = min(plan["rows_a_pass"], trial["batch_size"])
    config = SFTConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=bf16,
        padding_free=True,
        pad_to_multiple_of=None,
        gradient_checkpointing=False,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        train_sampling_strategy="sequential",  # the plan lists the rows in the product's order
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=trial["batch_size"] // rows,
        max_steps=len(plan["rates"]),
        optim="adamw_torch_fused",
        learning_rate=trial["lr"],
        weight_decay=trial["weight_decay"],
        adam_beta1=trial["betas"][0],
        adam_beta2=trial["betas"][1],
        max_grad_norm=trial["clip"],
        save_strategy="no",
        logging_strategy="no" if report_to == "none" else "steps",
        report_to=report_to,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    return Trainer(
        plan["rates"],
        model=model,
        args=config,
        processing_class=AutoTokenizer.from_pretrained(plan["model"]),
        train_dataset=Dataset.from_list(plan["train"]),
        eval_dataset=Dataset.from_list(plan["eval"]),
    )


def run_trial(plan: dict, trial: dict, report_to: str = "none") -> dict:
    """The same fields as `tools.product_trials` gives."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(plan, trial, folder, report_to)
        if len(plan["trials"]) == 1:
            _reset_peak_memory()
        started = time.time()
        trainer.train()
        trained = time.time()
        eval_loss = trainer.eval_loss()
    return {
        "method": trial["method"],
        "lr": trial["lr"],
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
