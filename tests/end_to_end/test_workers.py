"""Trials on two Ray Train workers."""

import pytest

import sweeps
from tests.commands import alive, results_in, start, wait_until, watch, write_sweep
from tests.tiny import faulty_arms, save_faulty_model

TRAIN = {"steps": 12, "batch_size": 4, "max_length": 64, "precision": "fp32", "lr": 3e-3, "rank": 4}


def test_two_workers_survive_pruning_a_death_and_running_out_of_memory(tmp_path):
    arms = faulty_arms(
        tmp_path,
        mortal={"dies_at": 8, "once": str(tmp_path / "died"), "rank": 1},
        squeezed={"most_rows": 1, "rank": 1},
    )
    arms["squeezed"]["batch_size"] = 4
    arms["full"] = {"method": "full", "lr": {"grid": [3e-3, 4e-3, 1e-7, 5e-3]}}
    model = save_faulty_model(tmp_path / "model")
    train, search = TRAIN | {"batch_size": 5, "checkpoint_every": 5}, {"trials": 4, "seeds": 0}
    file = write_sweep(tmp_path, model, trust_remote_code=True, train=train, arms=arms, search=search)
    driver = start("run", file, "resources.workers=2", "resources.at_once=1", cwd=tmp_path)
    _, processes, addresses = watch(driver)
    assert addresses <= {"127.0.0.1", "::1"}
    wait_until(lambda: not alive(processes), seconds=20)

    folder = tmp_path / "runs" / "tiny"
    trials = {trial["id"]: trial for trial in results_in(folder)["trials"]}
    assert [trials[f"full-0{n}"]["status"] for n in (1, 2, 3, 4)] == [
        "finished",
        "finished",
        "pruned",
        "finished",
    ]
    assert [retry["cause"] for retry in trials["mortal-01"]["retries"]] == ["lost"]
    assert trials["squeezed-01"]["adjusted"] == {"micro_batch_size": 1}
    for name, parallel in {"mortal-01": "ddp", "squeezed-01": "ddp", "full-04": "fsdp"}.items():
        hardware = trials[name]["hardware"]
        assert (hardware["runner"], hardware["workers"], hardware["parallel"]) == ("train", "2", parallel)
        (alone,) = sweeps.train(folder, trial=name, out=tmp_path / name, quiet=True).trials
        assert trials[name]["metrics"]["eval_loss"] == pytest.approx(alone.metrics["eval_loss"], rel=1e-4)
