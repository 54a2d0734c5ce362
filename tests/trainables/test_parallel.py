"""Two workers on gloo, under DDP or FSDP, compute what one does."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.jobs import finish, make_job
from tests.preference_jobs import preference_job
from tests.tiny import save_tiny_model
from trainables.scoring.spec import MetricSpec
from trainables.training.checkpoints import checkpoint_path
from trainables.training.loop import run_trial
from trainables.training.trial_files import read_scores

JOINING = """
import gc, os, pickle, resource, sys
from pathlib import Path
from torch import distributed
from trainables.hardware.host_memory import status_mb
from trainables.models.adapters import import_peft
from trainables.training.trial_model import ModelCache
from trainables.training import evaluation
from trainables.training.loop import run_trial
from trainables.training.process_group import Distributed

import_peft()
gc.freeze()
folder, rank = Path(sys.argv[1]), int(sys.argv[2])
distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
group, cache, jobs = Distributed(), ModelCache(), pickle.loads((folder / "jobs").read_bytes())
"""
# gloo's threads abort the process if they free a tensor while Python shuts down, even after
# destroy_process_group().
LEAVING = """
distributed.barrier()
os._exit(0)
"""
WORKER = """
records, asked, generate = {}, {}, evaluation.write_answers
for name, job in jobs.items():
    evaluation.write_answers = lambda *a, **more: asked.update({name: len(a[2])}) or generate(*a, **more)
    records[name] = list(run_trial(job, cache, group))
(folder / f"records-{rank}").write_bytes(pickle.dumps((records, asked)))
"""
CAPPED_WORKER = """
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or a thread's stack may be what meets the cap
first, by_rank = jobs
cap_mb, job = by_rank[rank]
list(run_trial(first, cache, group))  # starts the libraries' threads, whose stacks count
limit = int((status_mb("VmData") + cap_mb) * 2**20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
*_, last = run_trial(job, ModelCache(), group if job.shards else None)
resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
(folder / f"records-{rank}").write_bytes(pickle.dumps(last))
"""
METRICS = (MetricSpec(name="token_f1"),)
AUTO = {"steps": None, "epochs": "auto", "schedule": "wsd"}
# 48 rows in batches of 47 leave a step of one row, so one worker has none.
CASES = {
    "lora": ("llama", "ddp", {"method": "lora", "batch_size": 5}),
    "lora, uneven passes": ("gpt2", "ddp", {"method": "lora", "batch_size": 5, "micro_batch_size": 2}),
    "nf4": ("llama", "ddp", {"method": "lora", "quantization": "nf4"}),
    "experts": ("qwen3_moe", "ddp", {"method": "lora", "quantization": "nf4", "steps": 3}),
    "full, experts": ("gpt_oss", "fsdp", {"method": "full", "steps": 3}),
    "one row": ("llama", "ddp", {"method": "lora", "batch_size": 47, "steps": 3}),
    "muon": ("llama", "ddp", {"method": "full", "optimizer": "muon", "steps": 2, "lr": 1e-4}),
    "full": ("llama", "fsdp", {"method": "full", "batch_size": 5, "clip": 0.5, "checkpoint_every": 4}),
    "full, tied": ("gpt2", "fsdp", {"method": "full", "batch_size": 5, "micro_batch_size": 2}),
    "full, one row": ("qwen2", "fsdp", {"method": "full", "batch_size": 47, "steps": 3}),
    "full, padded": ("cohere", "fsdp", {"method": "full", "gradient_checkpointing": True}),
    "full, best": ("llama", "fsdp", {"method": "full", "eval_every": 2, "end_on": "best", "lr": 0.02}),
    "full, auto": ("llama", "fsdp", {"method": "full", "batch_size": 48, "lr": 3e-4} | AUTO),
    "frozen base": ("llama", "fsdp", {"method": "lora", "batch_size": 5, "checkpoint_every": 4}),
    "frozen base, best": ("gpt2", "fsdp", {"method": "ia3", "eval_every": 2, "end_on": "best", "lr": 0.3}),
    "frozen experts": ("qwen3_moe", "fsdp", {"method": "lora", "gradient_checkpointing": True, "steps": 3}),
    "lora, best": ("llama", "ddp", {"method": "lora", "eval_every": 2, "end_on": "best", "lr": 0.02}),
    "full, bf16": ("gpt2", "fsdp", {"method": "full", "precision": "bf16", "steps": 3}),
    "full, fp16": ("llama", "fsdp", {"method": "full", "precision": "fp16", "steps": 3}),
    "kto": ("llama", "ddp", {"loss": "kto", "method": "lora", "micro_batch_size": 2}),
    "kto, full": ("gpt2", "fsdp", {"loss": "kto", "method": "full", "batch_size": 23, "steps": 3}),
    "frozen base, orpo": ("llama", "fsdp", {"loss": "orpo", "method": "lora"}),
}


def losses(records):
    points = [point for record in records for point in record.points]
    return {point.step: point.metrics["loss"] for point in points if "loss" in point.metrics}


def moved(job, name, **changes):
    return job.model_copy(update={"folder": job.folder.with_name(name), **changes})


def on_two_workers(program, jobs, folder):
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    variables = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", JOINING + program + LEAVING, folder]
    workers = [subprocess.Popen([*command, rank], env=os.environ | variables) for rank in "01"]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [pickle.loads((folder / f"records-{rank}").read_bytes()) for rank in "01"]


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    """The jobs, the records of each worker, and how many answers each was asked for."""

    def job(architecture, **settings):
        make = preference_job if "loss" in settings else make_job
        return make(tiny_model(architecture), tmp_path_factory.mktemp("job"), **{"dropout": 0} | settings)

    jobs = {name: job(architecture, **settings) for name, (architecture, _, settings) in CASES.items()}
    for name in jobs:
        update = {"shards_base": name.startswith("frozen"), "metrics": METRICS, "max_new_tokens": 5}
        jobs[name] = jobs[name].model_copy(update=update | {"saves_model": True, "measures_lengths": True})
    jobs["diverging"] = job("llama", method="full", lr=1e6, clip=None)
    for method in ("lora", "full"):
        jobs[f"{method} with dropout"] = whole = job("gpt2", method=method, dropout=0.2, checkpoint_every=4)
        jobs[f"{method} resumed"] = moved(whole, "resumed", resume_from=checkpoint_path(whole.folder, 4))
    return jobs, *zip(*on_two_workers(WORKER, jobs, tmp_path_factory.mktemp("group")), strict=True)


@pytest.mark.parametrize("case", CASES)
def test_two_workers_give_the_losses_and_weights_of_one(trained, case):
    jobs, (records, _), _ = trained
    job, last = jobs[case], records[case][-1]
    alone, expected = finish(moved(job, "alone"))
    assert (last.status, last.hardware.get("parallel")) == ("finished", CASES[case][1]), last.error
    close = 2e-3 if job.settings.precision == "fp16" or case == "muon" else 1e-4  # Muon rounds to bf16
    if job.settings.precision == "bf16":
        close = 1e-2
    assert losses(records[case]) == pytest.approx(expected, rel=close)
    for name in ("eval_loss", "train_tokens", "trainable_parameters"):
        assert last.metrics[name] == pytest.approx(alone.metrics[name], rel=close)
    norms = [p.metrics["grad_norm"] for r in records[case] for p in r.points if "grad_norm" in p.metrics]
    assert norms[0] == pytest.approx(first_norm(moved(job, "again")), rel=10 * close)
    ours, theirs = (
        load_file(next(job.folder.with_name(name).glob("model/*.safetensors"))) for name in ("trial", "alone")
    )
    torch.testing.assert_close(ours, theirs, atol=job.settings.lr * (5 if close > 1e-4 else 0.5), rtol=0)


@pytest.mark.parametrize("case", ["lora", "full", "full, padded", "frozen base", "full, experts"])
def test_the_workers_share_the_evaluation_and_give_the_answers_of_one(trained, case):
    job = trained[0][case]
    finish(moved(job, "by one"))
    together, alone = (read_scores(job.folder.with_name(name), "eval") for name in ("trial", "by one"))
    assert together.predictions == alone.predictions
    assert together.rows["eval_loss"].totals == pytest.approx(alone.rows["eval_loss"].totals, rel=1e-3)
    shares = [passes[case] for passes in trained[2]]
    assert shares == [len(alone.predictions) // 2] * 2


def first_norm(job):
    """Adam hides a gradient that is wrong by a factor; its norm does not."""
    return next(p.metrics["grad_norm"] for r in run_trial(job) for p in r.points if "grad_norm" in p.metrics)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_group_resumes_to_the_same_losses_with_dropout_on(trained, method):
    _, (records, _), _ = trained
    whole, resumed = losses(records[f"{method} with dropout"]), losses(records[f"{method} resumed"])
    assert resumed == {step: whole[step] for step in range(5, 9)}


def test_one_worker_goes_on_from_a_sharded_groups_checkpoint(trained):
    jobs, (records, _), _ = trained
    _, rest = finish(moved(jobs["full"], "rest", resume_from=checkpoint_path(jobs["full"].folder, 4)))
    assert rest == pytest.approx({step: losses(records["full"])[step] for step in range(5, 9)}, rel=1e-4)


def test_the_workers_agree_on_divergence(trained):
    _, by_worker, _ = trained
    assert [records["diverging"][-1].status for records in by_worker] == ["diverged"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_a_model_too_large_for_one_worker_trains_on_two(tiny_model, tmp_path):
    # Matrices of over 4 MiB, as in a real model: smaller ones would leave holes in the heap.
    shape = {"hidden_size": 384, "intermediate_size": 3072, "num_hidden_layers": 32}
    large = save_tiny_model(tmp_path / "model", "llama", **shape)
    weights_mb = (large.path / "model.safetensors").stat().st_size / 2**20

    def job(source, name, **settings):
        one = make_job(source, tmp_path / name, steps=2, batch_size=2, lr=1e-4, targets="q_proj", **settings)
        return one.model_copy(update={"shards_base": True, "saves_model": False})

    # The frozen base alone is over its cap. So is the state of full fine-tuning, at four times the weights.
    caps = {"lora": 0.95 * weights_mb, "full": 3 * weights_mb}

    def capped(name, *by_rank):
        """In new processes: the cap counts the heap that an earlier trial grew, though it is free again."""
        (tmp_path / name).mkdir(exist_ok=True)
        first = job(tiny_model("llama"), f"{name}/first", method="full")
        jobs = first, [(caps[one.settings.method], one) for one in by_rank]
        return on_two_workers(CAPPED_WORKER, jobs, tmp_path / name)

    lora, full = (job(large, method, method=method) for method in caps)
    ends = capped("lora", lora, lora) + capped("full", full, full)
    assert [end.status for end in ends] == ["finished"] * 4, [end.error for end in ends]
    alone = capped("alone", *(moved(one, "alone", shards=False) for one in (lora, full)))
    assert [end.status for end in alone] == ["out_of_memory"] * 2, [end.error for end in alone]
    uncapped, _ = finish(moved(lora, "uncapped"))
    assert ends[0].metrics["eval_loss"] == pytest.approx(uncapped.metrics["eval_loss"], rel=1e-4)
