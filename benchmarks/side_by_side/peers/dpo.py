"""TRL's DPOTrainer. The reference's log-probabilities are computed beforehand, and once for all trials."""

from pathlib import Path

from datasets import Dataset, load_from_disk
from filelock import FileLock
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from benchmarks.side_by_side.peers.trial import Following, arguments_for, model_for


class Trainer(Following, DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset  # it is tokenized, and DPOConfig has no skip_prepare_dataset

    def eval_loss(self) -> float:
        return self.evaluate()["eval_loss"]


def trainer_for(plan: dict, trial: dict, folder: str) -> Trainer:
    model = model_for(plan, trial)
    config = DPOConfig(
        beta=trial["beta"],
        precompute_ref_log_probs=True,
        logging_strategy="no",
        report_to="none",
        **arguments_for(plan, trial, folder),
    )
    return Trainer(
        plan["rates"],
        model=model,
        args=config,
        processing_class=AutoTokenizer.from_pretrained(plan["model"]),
        train_dataset=_on_disk(plan, "train"),
        eval_dataset=_on_disk(plan, "eval"),
    )


def _on_disk(plan: dict, split: str) -> Dataset:
    """TRL keeps the log-probabilities beside a stored data set, where later trials find them."""
    path = Path(plan["out"], split)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            Dataset.from_list(plan[split]).save_to_disk(path)
    return load_from_disk(path)
