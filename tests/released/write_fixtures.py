"""Has a release write everything that users store, and packs it for the tests beside this file.

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=$PWD python THIS_FILE format-N.tar.xz

The paths in the archive exist on no machine that runs the tests, like those of a folder that was copied.
"""

import json
import os
import random
import shutil
import signal
import sys
import tarfile
from pathlib import Path

ROOT = Path("/tmp/sweepwright-fixtures")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": f"{ROOT}/hub", "SWEEPWRIGHT_CACHE": f"{ROOT}/cache"}

import sweeps  # noqa: E402
from tests.commands import curve, results_in, start, wait_until  # noqa: E402
from tests.jobs import write_intents  # noqa: E402
from tests.tiny import save_tiny_model  # noqa: E402

REVISION = "0123456789abcdef0123456789abcdef01234567"
INTENTS = """\
model: tests/tiny
data:
  train: intents.csv
  eval: 0.1
  test: 0.1
  prompt: "Request: {text}\\nIntent:"
  completion: " {label}"
resources: {device: cpu, cpus: 1, at_once: 1}
"""
FILES = {
    "finished.yaml": INTENTS
    + """\
train: {steps: 40, batch_size: 4, max_length: 64, precision: fp32}
arms:
  lora: {rank: 4, lr: {loguniform: [1e-2, 1e-1]}}
  full: {method: full, lr: 1e-4}
metrics: [exact_match, {function: "checks:accuracy", direction: max}]
search: {trials: 2, seeds: 2}
tracking: {register: intents}
""",
    "stopped.yaml": INTENTS
    + """\
train: {steps: 120, batch_size: 4, max_length: 64, precision: fp32, checkpoint_every: 20}
arms:
  lora: {rank: 4, lr: {grid: [1e-3, 3e-3]}}
search: {seeds: 0}
""",
    # It leaves out every key whose default depends on the data, and its rows have near-copies.
    "defaults.yaml": """\
model: tests/tiny
data:
  train: copies.csv
  prompt: "Request: {text}\\nIntent:"
  completion: " {label}"
resources: {device: cpu, cpus: 1, at_once: 1}
train: {steps: 4, batch_size: 4, precision: fp32}
arms:
  lora: {rank: 4}
metrics: [accuracy]
search: {trials: 1, seeds: 0}
""",
    "chat.yaml": """\
model: model
data: {train: chat.jsonl}
arms:
  dora: {method: dora, rank: 2, steps: 8, checkpoint_every: 4, max_length: 64, precision: fp32}
resources: {device: cpu, cpus: 1}
""",
    "story.yaml": """\
task: pretrain
data: {train: story.txt, tokenizer: char}
arms:
  gpt2: {layers: 1, heads: 2, width: 8, steps: 8, checkpoint_every: 4, max_length: 32, precision: fp32}
resources: {device: cpu, cpus: 1}
""",
    "checks.py": "def accuracy(prediction, row):\n    return len(set(prediction) & set(row['label'])) / 26\n",
}


def write_inputs():
    repository = ROOT / "hub" / "models--tests--tiny"
    save_tiny_model(repository / "snapshots" / REVISION, n_embd=16)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(REVISION)
    shutil.copytree(repository / "snapshots" / REVISION, ROOT / "model")
    for name, text in FILES.items():
        (ROOT / name).write_text(text)
    write_intents(ROOT / "intents.csv")
    copies = [f"order {n}{end},{('refund', 'track')[n % 2]}\n" for n in range(50) for end in ("", "!")]
    (ROOT / "copies.csv").write_text("".join(["text,label\n", *copies]))
    turns = [[("user", f"hélp {n}"), ("assistant", "refund " * (1 + n % 3))] for n in range(30)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in row]} for row in turns]
    (ROOT / "chat.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (ROOT / "story.txt").write_text(" ".join(random.Random(0).choices(["the", "cat", "sat"], k=500)))


def write_stopped_sweep():
    """Also what this release makes of it when it is resumed."""
    folder, resumed = ROOT / "runs" / "stopped", ROOT / "cache" / "resumed"
    command = start("run", "stopped.yaml", cwd=ROOT)
    wait_until((folder / "trials/lora-02/checkpoints/step-00000040.pt").exists, command)
    command.send_signal(signal.SIGTERM)
    command.communicate()
    assert [trial["status"] for trial in results_in(folder)["trials"]] == ["finished", "running"]
    results = sweeps.run("stopped.yaml", out=shutil.copytree(folder, resumed))
    expected = {"losses": curve(resumed, "lora-02"), "eval_loss": results.trials[1].metrics["eval_loss"]}
    (ROOT / "stopped-resumed.json").write_text(json.dumps(expected))


def wanted(entry):
    """A report is 4 MB of plotly.js, and no release reads one. Logs name the machine."""
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if Path(entry.name).name in ("cache", "report.html", "sweep.log") else entry


def main(archive):
    ROOT.mkdir()
    os.chdir(ROOT)
    write_inputs()
    sweeps.run("finished.yaml")
    sweeps.run("defaults.yaml")
    write_stopped_sweep()
    sweeps.train("chat.yaml", out="runs/chat")
    sweeps.train("story.yaml", out="runs/story")
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(ROOT, ".", filter=wanted)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
