"""References that exist already, and a sweep that starts from an earlier one."""

import csv
import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sweeps
from sweeps.drafting.sources import read_or_draft
from sweeps.folder.results import Interval
from sweeps.report.write import write_files
from sweeps.summary.headline import headline
from sweeps.summary.references import reference_notes, replace_or_keep
from tests.fake_endpoint import fake_endpoint
from tests.sweeps.played import opened, play
from tests.sweeps.test_references import ANSWERS, LABELS, ROWS, TEXTS, answers_of, made_up, sweep_in
from trainables.errors import InputError
from trainables.training.trial_files import read_scores

LABELLED = {"metrics": ["accuracy"], "labels": "auto"}
RIGHT = {text: answer for split in ROWS for text, answer in ROWS[split]}


def oracle(messages):
    return RIGHT[messages[-1]["content"].partition(": ")[2].partition("\n")[0]]


def finished(folder, content, overrides=()):
    recorder, _ = opened(folder, content, overrides)
    play(recorder)
    recorder.close("finished")
    recorder.save()
    return recorder


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    return str(path)


@pytest.fixture(scope="module")
def last_week(tiny_model, tmp_path_factory):
    """A sweep with a template of its own, on one file."""
    folder = tmp_path_factory.mktemp("last-week")
    content = sweep_in(folder, tiny_model(), {"train": made_up(120, 1)}, search={"trials": 2}, **LABELLED)
    content["data"] |= {"prompt": "Ticket: {text}\nKind:", "eval": 0.1, "test": 0.2}
    del content["train"]["lr"]
    content["train"]["steps"] = 8
    content["arms"] = {"lora": {"method": "lora", "rank": 4}}
    return finished(folder / "out", content)


@pytest.fixture(scope="module")
def compared(last_week, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    sweeps.export(last_week.folder, to=folder / "adapter", format="adapter")
    sweeps.export(last_week.folder, to=folder / "merged", format="merged")
    rows = ROWS | {"train": made_up(45, 7)}
    with fake_endpoint(oracle, busy=1) as server:
        references = {
            "production": {"model": str(last_week.folder)},
            "adapter": {"model": str(folder / "adapter")},
            "merged": {"model": str(folder / "merged")},
            "api": {"endpoint": server.url, "model": "any", "shots": 2},
        }
        content = sweep_in(folder, tiny_model("llama"), rows, references=references, **LABELLED)
        recorder = finished(folder / "out", content)
        calls = len(server.answered)
        opened(folder / "out", content)
        assert len(server.answered) == calls == len(ROWS["eval"]) + len(ROWS["test"])
    return recorder, server


@pytest.mark.parametrize("name", ["production", "adapter", "merged"])
def test_an_existing_model_answers_in_its_own_template_as_predict_does(compared, last_week, name):
    results, folder = compared[0].results, compared[0].folder
    assert results.references[name].error is None
    expected = [row["answer"] for row in sweeps.predict(last_week.folder, TEXTS["test"])]
    assert answers_of(folder, results, name) == expected
    assert results.verdict.references[name].mean == pytest.approx(
        np.mean(np.array(expected) == ANSWERS["test"])
    )


def test_an_endpoint_is_told_the_labels_and_shown_only_training_rows(compared):
    recorder, server = compared
    assert recorder.results.verdict.references["api"].mean == 1
    for request in server.answered:
        system, *shots, _ = request["messages"]
        assert sorted(system["content"].splitlines()[1:]) == sorted(LABELS)
        assert [" n7x" in turn["content"] for turn in shots] == [True, False] * 2
    assert headline(recorder.results).startswith("one loses to the reference api")
    assert "Keep api: one is worse" in write_files(recorder.folder).read_text()


@pytest.mark.parametrize(
    ("gap", "advice"),
    [((0.2, 0.1, 0.3), "Replace production"), ((0.1, -0.1, 0.3), "Keep production: one is not shown")],
)
def test_a_model_is_replaced_only_if_it_is_shown_to_be_worse(compared, gap, advice):
    results = compared[0].results.model_copy(deep=True)
    results.verdict.references["production"].behind_choice = Interval(mean=gap[0], low=gap[1], high=gap[2])
    assert any(line.startswith(advice) for line in replace_or_keep(results))


def test_rows_that_a_reference_trained_on_are_left_out_of_its_comparison(last_week, tiny_model, tmp_path):
    data = last_week.manifest.open_data(last_week.manifest.sweep.model, last_week.folder)
    held_out = {one.row["text"] for split in ("eval", "test") for one in data.questions(split)}
    trained = [row for row in made_up(120, 1) if row[0] not in held_out][:7]
    rows = {"train": made_up(45, 7), "eval": ROWS["eval"], "test": [*trained, *ROWS["test"]]}
    references = {"production": {"model": str(last_week.folder)}}
    results = finished(
        tmp_path / "out", sweep_in(tmp_path, tiny_model(), rows, references=references, **LABELLED)
    ).results
    assert "leaves out 7 held-out rows: it was trained on them" in " ".join(reference_notes(results))
    ours = read_scores(tmp_path / "out" / results.trial(results.best).folder, "test")
    fresh = [one.prediction == one.reference.strip() for one in ours.predictions if " n3x" in one.prompt]
    assert results.verdict.references["production"].arm_mean == pytest.approx(np.mean(fresh))


def test_on_free_text_a_model_is_compared_on_the_bits_that_transformers_gives(tiny_model, tmp_path):
    rows = {split: [(text, f"We will look at {text}.") for text in TEXTS[split]] for split in ROWS}
    other = tiny_model("llama").path
    content = sweep_in(
        tmp_path, tiny_model(), rows, references={"other": {"model": str(other), "chat": False}}
    )
    found = finished(tmp_path / "out", content).results.verdict.references["other"]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(other), AutoTokenizer.from_pretrained(other)
    nats = 0.0
    for text, answer in rows["test"]:
        prompt = content["data"]["prompt"].format(text=text)
        ids = torch.tensor([[*tokenizer.encode(f"{prompt} {answer}"), tokenizer.eos_token_id]])
        start = len(tokenizer.encode(prompt))
        logs = model(ids).logits[0, start - 1 : -1].detach().log_softmax(-1)
        nats -= float(logs[range(len(logs)), ids[0, start:]].sum())
    size = sum(len(f" {answer}") for _, answer in rows["test"])
    assert found.metric == "bits_per_byte"
    assert found.mean == pytest.approx(nats / math.log(2) / size, rel=0.04)


def test_a_sweep_may_be_references_alone(last_week, tiny_model, tmp_path):
    with fake_endpoint(oracle) as server:
        references = {
            "production": {"model": str(last_week.folder)},
            "api": {"endpoint": server.url, "model": "any"},
        }
        content = sweep_in(tmp_path, tiny_model(), references=references, **LABELLED)
        content = {key: content[key] for key in ("name", "data", "references", *LABELLED)}
        assert sweeps.plan(content)["arms"] == {}
        results = sweeps.run(content, out=tmp_path / "out")
    assert not results.trials
    assert headline(results).startswith("api wins, with test_accuracy 1")
    assert list(results.verdict.references) == ["api", "words", "production"]
    assert "api wins" in (tmp_path / "out" / "report.html").read_text()
    assert sweeps.status(tmp_path / "out")["headline"] == headline(results)
    with pytest.raises(InputError, match="only compares references"):
        sweeps.export(tmp_path / "out", tmp_path / "model")


@pytest.mark.parametrize(
    "metric",
    [
        {"name": "judge", "endpoint": "http://127.0.0.1:1/v1", "model": "any"},
        {"name": "lm_eval", "task": "any"},
    ],
)
def test_references_alone_refuse_a_metric_that_would_not_score_them(tiny_model, tmp_path, metric):
    content = sweep_in(tmp_path, tiny_model(), references={"words": {"method": "tfidf"}}, metrics=[metric])
    del content["arms"]
    with pytest.raises(InputError, match=f"metrics has {metric['name']}, which scores only arms"):
        read_or_draft(content, ())


def test_a_reference_that_cannot_be_had_costs_the_sweep_nothing(tiny_model, tmp_path):
    with fake_endpoint(lambda _: 400) as server:
        references = {"gone": {"model": "./nowhere"}, "api": {"endpoint": server.url, "model": "any"}}
        content = sweep_in(tmp_path, tiny_model(), references=references, **LABELLED)
        results = finished(tmp_path / "out", content).results
    assert "nowhere is not a folder" in results.references["gone"].error
    assert "39 of 39 calls failed" in results.references["api"].error
    assert results.best


@pytest.mark.parametrize("is_merged", [False, True])
def test_next_week_trains_once_and_holds_out_no_row_that_was_trained_on(last_week, tmp_path, is_merged):
    new = [*made_up(60, 9), *((f"cancel my plan n8x{n}", "cancel") for n in range(20))]
    path = write_rows(tmp_path / "new.csv", [*new, *made_up(120, 1)[::-1]] if is_merged else new)
    file = read_or_draft(path, [f"search.start_from={last_week.folder}", "resources.device=cpu"])
    recorder = finished(tmp_path / "out", file.document.tree)
    results, then = recorder.results, last_week.results

    def held_out(one):
        data = one.manifest.open_data(one.manifest.sweep.model, one.folder)
        return {asked.row["text"] for split in ("eval", "test") for asked in data.questions(split)}

    assert {text for text in held_out(recorder) if " n1x" in text} == held_out(last_week)
    assert 15 < len(held_out(recorder) - held_out(last_week)) < 35
    assert [trial.arm for trial in results.trials] == ["lora"]
    assert results.trial(results.best).settings["lr"] == then.trial(then.best).settings["lr"]
    assert "cancel" in recorder.manifest.labels_of(recorder.manifest.sweep.model).names
    assert results.references["previous"].left_out == {}
    assert results.verdict.references["previous"].behind_choice.low is not None


def test_a_folder_that_refuses_new_data_names_start_from(last_week, tmp_path):
    folder = shutil.copytree(last_week.folder, tmp_path / "copy")
    content = last_week.manifest.sweep.model_dump(mode="json", include={"name", "model", "train", "arms"})
    content["data"] = last_week.manifest.sweep.data.model_dump(mode="json", exclude_defaults=True)
    content["data"]["train"] = write_rows(tmp_path / "more.csv", made_up(130, 1))
    with pytest.raises(InputError, match=r"search\.start_from"):
        opened(folder, content | LABELLED)


def test_start_from_must_name_a_sweep(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"search\.start_from: .* is not a sweep's folder"):
        opened(tmp_path / "out", sweep_in(tmp_path, tiny_model(), search={"start_from": str(tmp_path)}))


@pytest.mark.parametrize("against", [None, "api"])
def test_the_judge_counts_no_row_that_a_reference_left_out(tiny_model, tmp_path, against):
    def flaky(messages):
        return 400 if messages[-1]["content"].endswith(" n3x7\nIntent:") else oracle(messages)

    with fake_endpoint(flaky) as server, fake_endpoint(lambda _: '{"better": "tie"}') as judge:
        metric = {"name": "judge", "endpoint": judge.url, "model": "any", "against": against}
        references = {"api": {"endpoint": server.url, "model": "any"}}
        content = sweep_in(tmp_path, tiny_model(), references=references, metrics=[metric])
        results = finished(tmp_path / "out", content).results
    theirs, ours = (
        sum(read_scores(tmp_path / "out" / folder, "test").rows["judge"].weights)
        for folder in (results.references["api"].folder, results.trial(results.best).folder)
    )
    assert (theirs, ours) == (29, 29 if against else 30)
