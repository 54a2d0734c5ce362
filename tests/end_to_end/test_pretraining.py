import json
import random

import pytest
import transformers

import sweeps
from tests.commands import curve, results_in, start, sweepwright, wait_until, write_sweep
from trainables.models.source import ModelSource

SWEEP = """
name: story
task: pretrain
data: {train: story.txt, eval: 0.1, tokenizer: char}
train: {layers: 1, width: 32, max_length: 32, batch_size: 4, steps: 300, schedule: wsd, precision: fp32}
arms:
  gpt2: {heads: 2, lr: 1e-2, dropout: 0.1, checkpoint_every: 25}
  llama: {architecture: llama, lr: 1e-2, heads: {choice: [2, 3, 4]}, tokens: 12800}
search: {trials: 3, seeds: 0}
"""


@pytest.fixture
def file(tmp_path):
    words = random.Random(0).choices(["the", "cat", "sat", "on", "a", "mat", "and", "slept"], k=3000)
    (tmp_path / "story.txt").write_text(" ".join(words))
    (tmp_path / "story.yaml").write_text(SWEEP)
    return tmp_path / "story.yaml"


def test_a_pretrained_model_loads_in_transformers_and_can_be_fine_tuned(file, tmp_path):
    results = sweeps.run(file, out=tmp_path / "out", quiet=True)
    llamas = [trial for trial in results.trials if trial.arm == "llama"]
    assert [(trial.settings["heads"], trial.total_steps) for trial in llamas] == [(2, 100), (4, 100)]
    best = results.trial(results.best)
    folder = tmp_path / "out" / best.model_dir
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    text = (tmp_path / "story.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        text[int(0.9 * len(text)) :], return_tensors="pt"
    ).input_ids
    total = sum(
        model(block[:, :-1]).logits.log_softmax(-1).gather(2, block[:, 1:, None]).sum().item()
        for block in (ids[:, start : start + 33] for start in range(0, ids.shape[1] - 1, 32))
    )
    assert best.metrics["eval_loss"] == pytest.approx(-total / (ids.shape[1] - 1), rel=1e-4)
    assert best.metrics["eval_loss"] < 1
    assert "at " in (folder.parent / "sample.txt").read_text()

    tuning = write_sweep(
        tmp_path, ModelSource(name="story", path=folder), train={"steps": 5, "precision": "fp32"}
    )
    overrides = {"data.prompt": "{label}:", "data.completion": " mat"}
    assert sweeps.train(tuning, overrides, out=tmp_path / "tuned", quiet=True).status == "finished"


def test_a_killed_run_resumes_to_the_losses_of_an_unbroken_one(file, tmp_path):
    command = ("train", file, "--arm", "gpt2", "resources.cpus=1")
    killed, folder = start(*command, cwd=tmp_path, env={}), tmp_path / "runs" / "story-gpt2"
    wait_until(lambda: list(folder.glob("trials/*/checkpoints/step-*")), killed)
    killed.kill()
    killed.communicate()
    assert results_in(folder)["trials"][0]["steps"] < 300

    output, _ = sweepwright(*command, "--resume", cwd=tmp_path)
    assert "Resumed at step" in output
    assert all(
        word in (folder / "sweep.log").read_text()
        for word in ("grad_norm", "bits_per_byte", "left", "Sample:")
    )
    arguments = {"overrides": ["resources.cpus=1"], "arm": "gpt2", "quiet": True}
    unbroken = sweeps.train(file, out=tmp_path / "unbroken", **arguments).trials[0]
    assert curve(folder, "gpt2-01") == curve(tmp_path / "unbroken", "gpt2-01")

    by_path = folder / "trials" / "gpt2-01" / "checkpoints" / "step-00000275.pt"
    for out, resume in ((tmp_path / "elsewhere", by_path), (folder, 275)):
        resumed = sweeps.train(file, out=out, resume=resume, **arguments).trials[0]
        assert resumed.metrics["eval_loss"] == unbroken.metrics["eval_loss"]
    with pytest.raises(sweeps.InputError, match=r"kept checkpoints are steps \[275, 300\]"):
        sweeps.train(file, out=folder, resume=50, **arguments)
    with pytest.raises(sweeps.InputError, match="Add --resume"):
        sweeps.train(file, out=folder, **arguments)


def test_the_data_command_shows_blocks(file, tmp_path):
    output, _ = sweepwright("data", file, "--json", "--rows", 1, cwd=tmp_path)
    (example,) = json.loads(output)["splits"]["train"]["examples"]
    assert example["text"] == (tmp_path / "story.txt").read_text()[:33]
