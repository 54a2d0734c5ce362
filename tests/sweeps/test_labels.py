import csv

import pytest
from sklearn.metrics import f1_score
from transformers import AutoTokenizer

import sweeps
from sweeps.config.sweep_file import read_sweep
from sweeps.folder.changes import changes
from sweeps.preflight.preparation import prepare
from sweeps.summary.notes import cautions
from tests.compatibility.templates import save_tokenizer
from tests.tiny import save_tiny_model
from tests.tiny_sweep import tiny_sweep
from tests.trainables.data.test_thinking import TEMPLATE
from trainables.errors import InputError
from trainables.training.trial_files import read_scores

NAMES = ["card", "card lost", "think"]


@pytest.fixture
def sweep(tiny_model, tmp_path):
    def with_labels(train=NAMES * 4, held_out=NAMES, **keys):
        for name, labels in {"train": train, "eval": held_out}.items():
            with (tmp_path / f"{name}.csv").open("w", newline="") as file:
                rows = [(f"{name} {row}", label) for row, label in enumerate(labels)]
                csv.writer(file).writerows([("text", "category"), *rows])
        content = tiny_sweep(tiny_model()) | keys
        content["data"] |= {name: str(tmp_path / f"{name}.csv") for name in ("train", "eval")}
        return content

    return with_labels


def test_a_small_set_of_answers_is_named_with_what_suits_it(sweep):
    advice = (
        "The answers are 3 labels (card, card lost, think). Score them with metrics: [accuracy, macro_f1]."
    )
    shown = sweeps.data(sweep())
    assert shown["labels"] == NAMES
    for notes in (shown["notes"], prepare(read_sweep(sweep())).notes):
        assert any(note.startswith(advice) and "labels: auto" in note for note in notes)
    assert sweeps.data(sweep(train=list("abcdefgh")))["labels"] == []


@pytest.mark.parametrize("chat", [False, True])
def test_labels_have_the_tokens_that_are_trained(sweep, tmp_path, chat):
    content = sweep(labels="auto")
    if chat:
        content["model"], content["data"]["chat"] = (
            str(save_tiny_model(tmp_path / "m", vocab_size=400).path),
            True,
        )
        save_tokenizer(tmp_path / "m", TEMPLATE, ["<|eos|>"])
    manifest = prepare(read_sweep(content)).manifest
    labels, rows = manifest.data.labels[content["model"]], manifest.open_data(content["model"], tmp_path)
    trained = sorted(row.ids[row.supervised].tolist() for row in rows.scoring("eval", 128))
    assert (labels.names, sorted(labels.ids)) == (NAMES, sorted(ids[:-1] for ids in trained))
    tokenizer = AutoTokenizer.from_pretrained(content["model"])
    assert {trained[0][-1], *tokenizer.encode("\n", add_special_tokens=False)} <= set(labels.ends)


def test_a_sweep_that_began_by_reading_every_label_goes_on_without_the_beam(sweep):
    names = [f"card {letter}" for letter in "abcdefghijk"]
    file = read_sweep(sweep(train=names * 2, held_out=names, labels="auto"))
    manifest = prepare(file).manifest
    stored = manifest.model_dump(mode="json")
    (labels,) = stored["data"]["labels"].values()
    assert labels.pop("by_beam")  # format 2 was released without it
    for earlier, by_beam in ((manifest, True), (type(manifest).model_validate(stored), False)):
        assert [one.by_beam for one in prepare(file, earlier).manifest.data.labels.values()] == [by_beam]


def test_answers_that_reason_first_cannot_be_restricted(sweep, tmp_path):
    content = sweep(labels=NAMES, model=str(save_tiny_model(tmp_path / "m", vocab_size=400).path))
    save_tokenizer(tmp_path / "m", TEMPLATE, ["<|eos|>"])
    content["data"] |= {"chat": True, "completion": "<think>{text}</think>{category}"}
    with pytest.raises(InputError, match="reasoning"):
        sweeps.data(content)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"labels": ["card", "Think"]},
            r"labels lacks 2 labels \(.*think.*\), the answer of 2 of 3 eval rows",
        ),
        ({"labels": "auto", "held_out": ["a", "b", "card"]}, "training rows lack 2 labels"),
        ({"labels": "auto", "train": ["card"] * 4}, "only one answer"),
        ({"labels": [*NAMES, "z" * 250]}, "no room for it in the context"),
        ({"labels": "card, think"}, "give auto, or a list"),
        ({"labels": ["card", "card "]}, "two different labels"),
    ],
)
def test_labels_that_do_not_suit_the_rows_are_refused(sweep, keys, message):
    with pytest.raises(InputError, match=message):
        sweeps.data(sweep(**keys))


def test_a_rare_label_that_training_lacks_is_a_caution(sweep):
    manifest = prepare(read_sweep(sweep(held_out=[*NAMES, "rare"], labels="auto"))).manifest
    assert any("lack 1 label (rare), the answer of 1 of 4 eval rows" in note for note in manifest.data.notes)


def test_other_labels_make_another_sweep_once_it_has_answers(sweep):
    def changed(before, after, metrics):
        keys = [{"labels": before, "metrics": metrics}, {"labels": after, "metrics": ["accuracy"]}]
        return changes(*(prepare(read_sweep(sweep(**one))).manifest for one in keys), may_grow=True)

    assert changed(None, "auto", ["accuracy"]) == ["labels was None and is now auto"]
    assert changed(NAMES, [*NAMES, "more"], ["accuracy"])
    assert not changed(NAMES, NAMES[::-1], ["accuracy"])
    assert not changed(None, "auto", [])


@pytest.mark.parametrize("labels", [None, "auto"])
def test_a_trial_invents_answers_unless_it_has_labels(sweep, tmp_path, labels):
    results = sweeps.train(sweep(labels=labels, metrics=["accuracy", "macro_f1"]), out=tmp_path / "out")
    (trial,) = results.trials
    rows = read_scores(tmp_path / "out" / trial.folder, "eval").predictions
    answers, references = zip(*((row.prediction.strip(), row.reference.strip()) for row in rows), strict=True)
    expected = f1_score(references, answers, labels=NAMES, average="macro")
    assert trial.metrics["macro_f1"] == pytest.approx(expected)
    assert (
        trial.metrics["eval_no_label"] == sum(answer not in NAMES for answer in answers) == (not labels) * 3
    )
    assert any("no label" in note for note in cautions(results)) == (not labels)
    for row in rows if labels else ():
        assert sum(row.probabilities[name] for name in NAMES) == pytest.approx(1, abs=1e-5)
        assert row.confidence == row.probabilities[row.prediction] == max(row.probabilities.values())


def test_a_prompt_among_many_labels_predicts_the_answers_that_were_scored(sweep, tmp_path):
    names = [f"{first} {second}" for first in "abcdefgh" for second in ("card", "money order")]
    content = sweep(names * 4, names, labels=names, metrics=["accuracy"], arms={"p": {"method": "prompt"}})
    (trial,) = sweeps.train(content, arm="p", out=tmp_path / "out", quiet=True).trials
    scored = read_scores(tmp_path / "out" / trial.folder, "eval").predictions
    found = sweeps.predict(tmp_path / "out", tmp_path / "eval.csv")
    assert [row["answer"] for row in found] == [one.prediction for one in scored]
    assert [row["confidence"] for row in found] == pytest.approx([one.confidence for one in scored], abs=1e-4)
