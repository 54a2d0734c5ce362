"""The expert: Optuna over long-lived processes of one thread each. It tracks nothing and saves no model.

python -m benchmarks.side_by_side.peers.expert PLAN OUT PROCESSES
"""

import json
import multiprocessing
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from benchmarks.side_by_side.peers.trial import run_trial


def study_in(out: Path) -> optuna.Study:
    storage = JournalStorage(JournalFileBackend(str(out / "journal")))
    return optuna.create_study(study_name="expert", storage=storage, load_if_exists=True)


def work(trainer_for: Callable, plan: dict, out: Path, taken) -> None:
    def objective(trial: optuna.Trial) -> float:
        place = trial.suggest_int("place", 0, len(plan["trials"]) - 1)
        result = run_trial(trainer_for, plan, plan["trials"][place])
        (out / f"trial-{place}.json").write_text(json.dumps(result))
        return result["eval_loss"]

    study = study_in(out)
    while True:
        with taken.get_lock():
            if taken.value == len(plan["trials"]):
                return
            taken.value += 1
        study.optimize(objective, n_trials=1)


def main() -> None:
    plan, out, processes = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]), int(sys.argv[3])
    study = study_in(out)
    for place in range(len(plan["trials"])):
        study.enqueue_trial({"place": place})
    context = multiprocessing.get_context("fork")  # so that the libraries are imported once
    trainer_for = import_module(f"{__package__}.{plan['trainer']}").trainer_for
    arguments = (trainer_for, plan | {"out": out}, out, context.Value("i", 0))
    others = [context.Process(target=work, args=arguments) for _ in range(processes - 1)]
    for process in others:
        process.start()
    work(*arguments)
    for process in others:
        process.join()
    sys.exit(any(process.exitcode for process in others))


if __name__ == "__main__":
    main()
