"""Trials that run out of memory, workers that die, and a disk that fills up."""

import os
import subprocess
import time

import pytest

from tests.commands import (
    curve,
    our_table,
    results_in,
    start,
    sweepwright,
    tune_table,
    wait_until,
    write_sweep,
)
from tests.tiny import faulty_arms, save_faulty_model

TRAIN = {"steps": 12, "batch_size": 4, "max_length": 64, "precision": "fp32", "lr": 3e-3, "rank": 4}


def by_arm(folder):
    return {trial["arm"]: trial for trial in results_in(folder)["trials"]}


def test_trials_are_retried_after_running_out_of_memory_or_losing_their_worker(tmp_path):
    arms = faulty_arms(
        tmp_path,
        hopeless={"most_rows": 0},
        squeezed={"most_rows": 2},
        tight={"needs_checkpointing": True},
        healthy={},
        mortal={"dies_at": 7, "once": str(tmp_path / "died")},
        doomed={"dies_at": 2},
    )
    model = save_faulty_model(tmp_path / "model")
    train = TRAIN | {"checkpoint_every": 5}
    file = write_sweep(
        tmp_path, model, trust_remote_code=True, train=train, arms=arms, resources={"retries": 1}
    )
    output, errors = sweepwright("run", file, cwd=tmp_path)
    folder = tmp_path / "runs" / "tiny"
    trials = by_arm(folder)

    smallest = {"micro_batch_size": 1, "gradient_checkpointing": True}
    assert {
        arm: (trial["status"], [retry["cause"] for retry in trial["retries"]], trial["adjusted"])
        for arm, trial in trials.items()
    } == {
        "hopeless": ("out_of_memory", ["out_of_memory"] * 3, smallest),
        "squeezed": ("finished", ["out_of_memory"], {"micro_batch_size": 2}),
        "tight": ("finished", ["out_of_memory"] * 3, smallest),
        "healthy": ("finished", [], {}),
        "mortal": ("finished", ["lost"], {}),
        "doomed": ("failed", ["lost"], {}),
    }
    assert curve(folder, "mortal-01") == curve(folder, "healthy-01")
    for arm in ("squeezed", "tight", "mortal"):
        assert trials[arm]["settings"]["batch_size"] == 4
        assert trials[arm]["metrics"]["eval_loss"] == pytest.approx(
            trials["healthy"]["metrics"]["eval_loss"], 1e-4
        )
    assert "squeezed-01 ran out of memory, and is tried again with micro_batch_size=2" in output
    assert tune_table(folder) == our_table(folder)
    assert "The worker died" in trials["doomed"]["error"]
    assert "Traceback" not in output + errors


def test_a_sweep_in_which_all_fails_alike_stops_early_and_goes_on_once_mended(tmp_path):
    model = save_faulty_model(tmp_path / "model", needs_file=str(tmp_path / "mended"))
    arms, search = {"lora": {}, "full": {"method": "full"}}, {"trials": 4, "seeds": 0, "prune": False}
    file = write_sweep(tmp_path, model, trust_remote_code=True, arms=arms, search=search)
    output, errors = sweepwright("run", file, cwd=tmp_path, status=1)
    results = results_in(tmp_path / "runs" / "tiny")
    assert (results["status"], results["halted_by"], results["best"]) == ("failed", "same_failure", None)
    assert [trial["status"] for trial in results["trials"]].count("failed") == 3
    assert (output + errors).count("gremlin") == 1

    (tmp_path / "mended").touch()
    sweepwright("run", file, cwd=tmp_path)
    results = results_in(tmp_path / "runs" / "tiny")
    assert ([trial["status"] for trial in results["trials"]], results["warnings"]) == (["finished"] * 8, [])


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "disk", disk]).returncode:
        pytest.skip("mounting a small disk needs root, on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_the_sweep_resumes_once_there_is_room(small_disk, tmp_path):
    train = TRAIN | {"steps": 60, "checkpoint_every": 10}
    arms = {"full": {"method": "full", "seed": {"grid": [0, 1]}}}
    model = save_faulty_model(tmp_path / "model", pause=0.04)
    file = write_sweep(
        tmp_path, model, trust_remote_code=True, train=train, arms=arms, resources={"at_once": 1}
    )
    folder = small_disk / "out"
    driver = start("run", file, "--out", folder, cwd=tmp_path)
    wait_until((folder / "trials/full-02/checkpoints/step-00000010.pt").exists, driver)
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        while driver.poll() is None:
            try:
                filler.write(bytes(2**20))
            except OSError:
                time.sleep(0.01)
    output, errors = driver.communicate()
    assert driver.returncode == 1
    assert "is full" in output + errors
    assert "Traceback" not in output + errors
    first, second = results_in(folder)["trials"]
    assert (first["status"], second["status"]) == ("finished", "running")

    (small_disk / "filler").unlink()
    sweepwright("run", file, "--out", folder, cwd=tmp_path)
    again, second = results_in(folder)["trials"]
    assert (again["metrics"], second["status"]) == (first["metrics"], "finished")
    assert [step for step, _ in curve(folder, "full-02")] == list(range(1, 61))
