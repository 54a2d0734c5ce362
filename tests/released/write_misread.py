"""Has the first release train on rows that later ones read otherwise, or refuse.

cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python THIS_FILE misread-1.tar.xz
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import sweeps
from tests.tiny import save_tiny_model

REST = """
train: {steps: 4, checkpoint_every: 2, max_length: 64, precision: fp32, batch_size: 2}
search: {trials: 1, seeds: 0}
resources: {device: cpu, cpus: 1}
"""
LORA = "model: model\narms: {lora: {rank: 2}}\n"
TURNS = [
    ("user", "6 x 7?", True),
    ("assistant", "40", False),
    ("user", "No.", True),
    ("assistant", "42", True),
]
FLAGGED = {"messages": [dict(zip(("role", "content", "train"), turn, strict=True)) for turn in TURNS]}
FILES = {
    "flags.jsonl": (json.dumps(FLAGGED) + "\n") * 10,
    "flags.yaml": LORA + "data: {train: flags.jsonl}" + REST,
    "comma.csv": "text,label,\n" + "my card,card,\n" * 9 + "hello, where is it,shipping,\n",
    "comma.yaml": LORA + "data: {train: comma.csv, prompt: '{text}', completion: ' {label}'}" + REST,
    "texts/story.jsonl": '{"text": "the cat sat on the mat"}\n' * 60,
    "texts/notice-periods.jsonl": '{"text": "give a month of notice"}\n' * 60,
    "texts.yaml": "task: pretrain\narms: {gpt2: {layers: 1, heads: 2, width: 8}}\n"
    + "data: {train: texts, tokenizer: char}"
    + REST,
}


def wanted(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    unread = ("report.html", "sweep.log", "mlartifacts", "mlflow.db")
    return None if Path(entry.name).name in unread else entry


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as root:
        os.chdir(root)
        Path("texts").mkdir()
        for name, text in FILES.items():
            Path(name).write_text(text)
        save_tiny_model(Path("model").absolute(), n_embd=16)
        sweeps.run("flags.yaml", out="runs/sweep")
        for name in ("flags", "comma", "texts"):
            sweeps.train(f"{name}.yaml", out=f"runs/{name}")
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(root, ".", filter=wanted)
