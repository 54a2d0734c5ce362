"""Small preference data, and jobs on it."""

import json
import random

from trainables.data.spec import DataSpec
from trainables.settings import Settings
from trainables.tasks.preference import PREFERENCE
from trainables.training.job import Job

WORDS = ["where", "is", "my", "please", "help", "the", "a", "to", "zebra"]
GOOD, BAD = ["refund", "the", "order", "please"], ["account", "zebra", "the", "shipping"]


def write_preferences(path, rows=40, labelled=False):
    """Answers of unequal length, some of which begin alike. A third of the labels are true."""
    chance, lines = random.Random(0), []
    for row in range(rows):
        prompt = " ".join([str(row), *chance.choices(WORDS, k=chance.randint(1, 8))]) + ":"
        good, bad = (
            "".join(f" {w}" for w in chance.choices(own, k=chance.randint(2, 4))) for own in (GOOD, BAD)
        )
        label = row % 3 == 0
        single = {"completion": good if label else bad, "label": label}
        lines.append({"prompt": prompt} | (single if labelled else {"chosen": good, "rejected": bad}))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def preference_job(source, folder, labelled=False, **settings):
    folder.mkdir(exist_ok=True)
    spec = DataSpec(train=str(write_preferences(folder / "rows.jsonl", labelled=labelled)), eval=0.4)
    (tokens,) = PREFERENCE.prepare(spec, folder, {"": source}, 64).values()
    usual = {"steps": 4, "batch_size": 5, "max_length": 64, "precision": "fp32", "lr": 3e-3, "rank": 4}
    return Job(
        task=PREFERENCE.name,
        settings=Settings(**PREFERENCE.defaults | usual | settings),
        source=source,
        data_dir=tokens,
        folder=folder / "trial",
        measures_lengths=False,
        saves_model=False,
    )
