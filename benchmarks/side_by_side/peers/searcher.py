"""The expert's whole job: for each arm, eight trials of Optuna's TPE, and then the best on three fresh seeds.

python -m benchmarks.side_by_side.peers.searcher PLAN OUT PROCESSES
"""

import json
import multiprocessing
import random
import sys
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

import optuna

from benchmarks.side_by_side.peers.sft import trainer_for
from benchmarks.side_by_side.peers.trial import run_trial

TRIALS, SEEDS, STARTS = 8, 3, 3  # with Optuna's default of ten starts, TPE would be random throughout


def loss_of(plan: dict, trial: dict, split: str) -> float:
    chance, wanted = random.Random(trial["seed"]), len(plan["rates"]) * trial["batch_size"]
    rows = []
    while len(rows) < wanted:
        rows += chance.sample(plan["train"], len(plan["train"]))
    own = plan | {"train": rows[:wanted], "eval": plan[split], "trials": []}
    return run_trial(trainer_for, own, trial)["eval_loss"]


def suggested(trial: optuna.Trial, searched: dict) -> dict:
    return {
        name: trial.suggest_float(name, *written["loguniform"], log=True)
        if "loguniform" in written
        else trial.suggest_categorical(name, written["choice"])
        for name, written in searched.items()
    }


def main() -> None:
    plan, out, processes = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]), int(sys.argv[3])
    studies, running = {}, {}
    for name, arm in plan["arms"].items():  # it gets the product's ranges and first guess
        studies[name] = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=STARTS)
        )
        studies[name].enqueue_trial({setting: arm["first"][setting] for setting in arm["searched"]})
    waiting = list(plan["arms"]) * TRIALS
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        while waiting or running:
            while waiting and len(running) < processes:
                trial, arm = studies[name := waiting.pop(0)].ask(), plan["arms"][name]
                settings = arm["first"] | suggested(trial, arm["searched"])
                running[pool.submit(loss_of, plan, settings, "eval")] = name, trial
            for ended in wait(running, return_when=FIRST_COMPLETED).done:
                name, trial = running.pop(ended)
                studies[name].tell(trial, ended.result())
        best = {name: plan["arms"][name]["first"] | study.best_params for name, study in studies.items()}
        seeds = {
            name: [
                pool.submit(loss_of, plan, settings | {"seed": seed}, "test") for seed in range(1, SEEDS + 1)
            ]
            for name, settings in best.items()
        }
        (out / "losses.json").write_text(
            json.dumps({name: [one.result() for one in own] for name, own in seeds.items()})
        )


if __name__ == "__main__":
    main()
