import subprocess
import sys

import pytest

from sweeps.folder.results import Arm, Interval
from sweeps.folder.storage import Storage
from sweeps.summary.comparison import Group, comparison
from sweeps.summary.figures import with_margin
from sweeps.terminal.console import Terminal
from sweeps.terminal.summary import show_summary
from sweeps.verdict.conclude import conclude
from tests.sweeps.verdict.synthetic import LR_RANGE, add_arm, add_trial, sweep

COSTS = {"peak_memory_mb": 2210, "train_seconds": 29.04, "weights_mb": 312.5, "bits_per_weight": 32}


@pytest.fixture
def results(tmp_path):
    results = sweep()
    speed = {"examples_per_second": 16.5, "tflops": 0.12}
    add_arm(results, "qlora", [0.151, 0.162, 0.149], exact_match=0.701, **COSTS, **speed)
    add_arm(results, "full", [0.121, 0.129, 0.118], exact_match=0.785, **COSTS, **speed)
    results.arms["qlora"].searched = {"lr": {"loguniform": [1e-4, 2e-2]}, "rank": {"choice": [8, 16, 32]}}
    results.trial("qlora-00").settings |= {"lr": 0.002348, "rank": 16}
    results.verdict, results.pareto, results.best = conclude(results, tmp_path, 0.01)
    return results


def notes_of(results):
    return "\n".join(comparison(results).notes)


def test_the_table_lists_arms_best_first_within_110_columns(results):
    text = comparison(results)
    assert dict(zip(text.columns, text.rows[1], strict=True)) == {
        "arm": "qlora",
        "settings": "lr=2.35e-3 rank=16",
        "eval_loss": "0.154 (0.143 to 0.166)",
        "behind leader": "0.031 (0.017 to 0.046)",
        "chance best": "<1%",
        "exact_match": "0.701",
        "training memory": "2.16 GiB",
        "training time": "29 s",
        "weights in training": "312 MiB",
    }
    columns, rows = text.part(text.groups[Group.VERDICT])
    assert sum(max(map(len, column)) + 2 for column in zip(columns, *rows, strict=True)) <= 110


def test_the_table_shows_the_fixed_settings_that_differ_between_arms():
    results = sweep()
    add_trial(results, "short", {"eval_loss": 1}, {"steps": 6, "batch_size": 4, "method": "lora"})
    add_trial(results, "long", {"eval_loss": 2}, {"steps": 20, "batch_size": 4, "method": "lora"})
    add_trial(results, "full", {"eval_loss": 3}, {"epochs": 1.0, "batch_size": 4, "method": "full"})
    assert [row[1] for row in comparison(results).rows] == [
        "steps=6 method=lora",
        "steps=20 method=lora",
        "epochs=1",
    ]


def test_the_costs_of_training_and_of_serving_are_named_apart():
    results = sweep()
    costs = COSTS | {"eval_loss": 1, "serving_mb": 156, "eval_tokens_per_row": 18}
    add_trial(results, "full", costs, {"method": "full", "quantization": "none"})
    four_bits = {"serving_mb": 96, "bits_per_weight": 4.13}
    add_trial(results, "lora", costs | four_bits, {"method": "lora", "quantization": "nf4"})
    add_trial(results, "prompt", costs | {"eval_tokens_per_row": 308}, {"method": "prompt", "shots": 16})
    text = comparison(results)
    assert [row[1] for row in text.rows[:2]] == ["fixed", "quantization=nf4"]
    assert text.part(text.groups[Group.TO_TRAIN]) == (
        ["arm", "training memory", "training time"],
        [["full", "2.16 GiB", "29 s"], ["lora", "2.16 GiB", "29 s"], ["prompt", "-", "-"]],
    )
    assert text.part(text.groups[Group.TO_SERVE]) == (
        ["arm", "weights to serve", "prompt+answer tokens"],
        [
            ["full", "156 MiB at 16 bits", "18"],
            ["lora", "96 MiB at 4 bits", "18"],
            ["prompt", "156 MiB at 16 bits", "308"],
        ],
    )


@pytest.mark.parametrize("width", [60, 200])
def test_a_terminal_shows_every_column_unfolded_and_the_costs_apart(results, tmp_path, capsys, width):
    terminal = Terminal()
    terminal.console.width = width
    show_summary(terminal, results, Storage(tmp_path))
    heads = [line for line in capsys.readouterr().out.splitlines() if line.startswith("arm ")]
    assert all(any(title in head for head in heads) for title in comparison(results).columns)
    assert not any("training" in head and ("behind" in head or "exact_match" in head) for head in heads)


def test_the_first_table_has_two_scores_beside_the_objective_and_objectives_come_first():
    results = sweep(("eval_loss", "min"), ("rouge_l", "max"))
    results.metrics = ["exact_match", "accuracy", "rouge_l"]
    add_trial(results, "a", dict.fromkeys(["eval_loss", *results.metrics], 0.5))
    text = comparison(results)
    assert [text.part(places)[0] for places in text.groups.values()] == [
        ["arm", "settings", "eval_loss", "rouge_l", "exact_match"],
        ["arm", "accuracy"],
    ]


def test_a_users_own_metric_gets_a_column_and_bookkeeping_does_not(results):
    results.untrained = {"tiny": {"eval_loss": 5.0, "politeness": 0.1, "quantization_error": 0.0}}
    results.trial("full-01").metrics |= {"politeness": 0.8, "quantization_error": 0.1, "graphs": 3}
    assert comparison(results).columns[5:-3] == ["exact_match", "politeness"]


def test_throughput_is_shown_when_backends_differ(results):
    results.trial("full-01").settings["backend"] = "compile"
    assert comparison(results).columns[-2:] == ["examples/s", "TFLOPS"]


def test_a_fair_sweep_draws_no_caution_but_the_eval_split(results):
    notes = notes_of(results)
    assert "flatters" in notes
    assert "settings that were found" in notes
    assert not any(word in notes for word in ("edge", "unequal", "hardware", "shared", "diverged"))


def test_unequal_budgets_and_hardware_are_named(results):
    add_trial(results, "full", status="pruned")
    results.trial("full-01").hardware = {"device": "cuda", "device_name": "T4", "shared_device": "true"}
    results.trial("qlora-01").hardware = {"device": "cpu", "device_name": "EPYC", "threads": "2"}
    notes = notes_of(results)
    assert "(qlora 1, full 2)" in notes
    assert "qlora on EPYC, 2 threads; full on T4" in notes
    assert "Trials of full ran on a shared device" in notes


def test_gains_are_measured_from_the_fresh_seeds(results):
    results.untrained = {"tiny": {"eval_loss": 1.54}}
    add_trial(results, "qlora", {"eval_loss": 0.308}, baseline=True)
    notes = notes_of(results)
    assert "qlora 1.54 to 0.154, 90% better" in notes
    assert "from 0.308 to 0.154, 50% better" in notes


def test_without_a_confirm_stage_it_names_the_best_trial_and_still_flags_a_low_range():
    results = sweep()
    for lr, loss in ((2e-5, 3.0), (1e-4, 2.0), (9e-4, 1.25)):
        add_trial(results, "a", {"eval_loss": loss}, {"lr": lr})
    results.arms["a"].searched = LR_RANGE
    text = comparison(results)
    assert text.headline.startswith("a-02 is the best trial, with eval_loss 1.25. One seed proves no winner")
    assert text.rows == [["a", "lr=9e-4", "1.25"]]
    assert "Try lr: {loguniform: [9e-5, 9e-3]}." in text.notes[0]


def test_a_sweep_that_has_just_started_says_so():
    results = sweep(status="running")
    results.arms["a"] = Arm(budget=3)
    text = comparison(results)
    assert (text.headline, text.notes) == ("No trial has finished yet.", [])


def test_control_characters_in_names_are_spelled_out():
    results = sweep()
    add_trial(results, "a\x1b[2J\n", {"eval_loss": 1.0})
    text = comparison(results)
    assert text.rows[0][0] == r"a\x1b[2J\n"
    assert text.headline.isprintable()


@pytest.mark.parametrize(
    ("mean", "margin", "text"),
    [
        (0.41234, 0.01312, "0.412 (0.399 to 0.425)"),
        (41234.5, 131.2, "41,234 (41,103 to 41,366)"),
        (0.25, 3e-6, "0.25 (0.249997 to 0.250003)"),
        (5, 0, "5"),
    ],
)
def test_a_mean_is_rounded_to_its_margin(mean, margin, text):
    assert with_margin(Interval(mean=mean, low=mean - margin, high=mean + margin)) == text


def test_the_comparison_imports_nothing_heavy():
    code = "import sys, sweeps.summary.comparison; print({'scipy', 'plotly', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
