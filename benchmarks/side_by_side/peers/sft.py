"""TRL's SFTTrainer, without padding."""

from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from benchmarks.side_by_side.peers.trial import Following, arguments_for, model_for


class Trainer(Following, SFTTrainer):
    def __init__(self, rates: list[float], **arguments) -> None:
        super().__init__(rates, **arguments)
        self.scored = []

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
    model = model_for(plan, trial)
    config = SFTConfig(
        padding_free=True,
        dataset_kwargs={"skip_prepare_dataset": True},
        logging_strategy="no" if report_to == "none" else "steps",
        report_to=report_to,
        **arguments_for(plan, trial, folder),
    )
    return Trainer(
        plan["rates"],
        model=model,
        args=config,
        processing_class=AutoTokenizer.from_pretrained(plan["model"]),
        train_dataset=Dataset.from_list(plan["train"]),
        eval_dataset=Dataset.from_list(plan["eval"]),
    )
