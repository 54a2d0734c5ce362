import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.tiny import END, tiny_tokenizer
from trainables.data.finetune.prepare import prepare_data
from trainables.data.finetune.store import Dataset
from trainables.data.spec import DataSpec
from trainables.errors import InputError

# The tiny tokenizer has one token for each digit, x, y and z.
NUMBERED = [{"prompt": f"{n:03}", "completion": "xy"[n // 100]} for n in range(200)]


def row(prompt, completion):
    return {"prompt": "x" * prompt, "completion": "y" * completion}


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(rows))
    return DataSpec(train=path.name, eval=path.name), path.parent


@pytest.fixture
def numbers(prepared, decoded):
    def by_split(**settings):
        data = prepared(NUMBERED, **{"eval": 0.1, **settings})
        examples = {split: data.scoring(split, 256) for split in data.splits[1:]}
        examples["train"] = data.training(256, "completion")
        digits = {token: digit for digit in "0123456789" for token in tokenizer.encode(digit)}
        return {
            split: [int("".join(map(digits.get, e.ids[:3]))) for e in rows]
            for split, rows in examples.items()
        }

    tokenizer = tiny_tokenizer()
    return by_split


def test_shares_deal_every_row_to_exactly_one_split(numbers):
    splits = numbers(test=0.25)
    assert {split: len(rows) for split, rows in splits.items()} == {"train": 130, "eval": 20, "test": 50}
    assert sorted(n for rows in splits.values() for n in rows) == list(range(200))


def test_a_limit_is_a_seeded_sample_that_leaves_eval_unchanged(numbers):
    whole, limited = numbers(), numbers(limit={"train": 30}, test=0.1)
    assert limited["eval"] == whole["eval"] != numbers(seed=1)["eval"]
    assert len(limited["train"]) == 30
    assert set(limited["train"]) < set(whole["train"])
    assert 8 < sum(n >= 100 for n in limited["train"]) < 22
    assert not set(numbers(limit={"eval": 5})["train"]) & set(whole["eval"])


def test_a_tiny_file_gives_eval_one_row_and_a_single_row_is_refused(prepared):
    data = prepared(NUMBERED[:3], eval=0.1)
    assert (len(data.training(256, "all")), len(data.scoring("eval", 256))) == (2, 1)
    with pytest.raises(InputError, match=r"too few usable rows \(1\)"):
        prepared(NUMBERED[:1], eval=0.1)
    with pytest.raises(InputError, match="no usable rows"):
        prepared([])


def test_rows_that_were_trained_on_are_left_out_and_shared_prompts_are_counted(prepared, tmp_path):
    write(tmp_path / "held.json", [row(1, 1), row(2, 9), row(7, 1)])
    data = prepared([row(1, 1), row(2, 1), row(3, 1)], eval="held.json", copies="exact")
    assert [(asked.prompt, asked.reference) for asked in data.questions("eval")] == [
        ("xx", "y" * 9),
        ("x" * 7, "y"),
    ]
    assert data.notes == [
        "Dropped 1 eval row: the train split has the same prompt and answer.",
        "Overlap: train has the prompt of 1 eval row (out of 2), and the same answer for 0. "
        "Scores on eval may look better than they are.",
    ]
    assert (data.held_out_notes, data.trained_on) == (data.notes, [])
    assert data.describe(0, 256, "all")["splits"]["eval"]["overlap"] == {"train": {"rows": 1, "prompts": 2}}


def test_the_training_file_as_a_test_gives_the_rows_that_did_not_train(numbers):
    splits = numbers(test="rows.jsonl", limit={"train": 100, "test": 60})
    assert len(splits["test"]) == 60
    assert not set(splits["test"]) & set(splits["train"])


def test_a_split_that_was_all_trained_on_is_kept_and_marked(prepared):
    data = prepared(NUMBERED[:5])
    assert (len(data.scoring("eval", 256)), data.trained_on) == (5, ["eval"])
    assert prepared(NUMBERED[:1] * 10, eval=0.2, test=0.2).trained_on == ["eval", "test"]


@pytest.mark.parametrize("seed", range(5))
def test_a_share_keeps_the_copies_of_a_row_on_one_side(prepared, seed):
    rows = [row for number, row in enumerate(NUMBERED[:40]) for _ in range(1 + number % 4)] + NUMBERED[
        -1:
    ] * 100
    data = prepared(rows, eval=0.1, test=0.2, seed=seed)
    found = [[e.ids.tobytes() for e in data.training(256, "all")]]
    found += [[e.ids.tobytes() for e in data.scoring(split, 256)] for split in ("eval", "test")]
    assert sum(map(len, found)) == 200
    assert sum(len(set(split)) for split in found) == 41
    assert [len(split) for split in found[1:]] == pytest.approx([20, 40], abs=2)


def test_training_follows_the_trial_and_scoring_does_not(prepared):
    data = prepared([row(2, 1), row(6, 20), row(10, 1)], max_length=10)

    def counts(examples):
        return [(len(example.ids), int(example.supervised.sum())) for example in examples]

    assert counts(data.training(10, "completion")) == [(4, 2), (10, 4)]
    assert counts(data.training(6, "completion")) == [(4, 2)]
    assert counts(data.training(6, "all")) == [(4, 3), (6, 5), (6, 5)]
    assert counts(data.scoring("eval", 6)) == counts(data.scoring("eval", 10)) == [(4, 2), (10, 4)]
    assert data.scored_bytes("eval", 6).tolist() == [1, 4]
    assert data.questions("eval")[1].reference == "y" * 20
    assert "Dropped 1 eval row: the prompt fills max_length." in data.notes
    assert "Cut 1 train row at max_length (10); the longest has 27 tokens." in data.notes
    with pytest.raises(InputError, match=r"train split .* max_length \(2\)"):
        data.training(2, "completion")


def test_a_held_out_split_with_no_room_for_an_answer_is_refused(prepared):
    with pytest.raises(InputError, match=r"eval split .* shortest has 12 tokens"):
        prepared([row(12, 1), row(15, 1)], max_length=10)


def test_a_cut_conversation_asks_for_the_last_answer_that_starts_in_time(prepared):
    contents = "q", "é", "q", "z" * 200, "q", "late"
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    data = prepared([{"messages": turns}], max_length=80)
    (question,), (example,) = data.questions("eval"), data.scoring("eval", 80)
    assert question.reference == "z" * 200
    assert question.prompt_ids == example.ids[: len(question.prompt_ids)].tolist()
    assert data.scored_bytes("eval", 80).tolist() == [2 + 80 - len(question.prompt_ids)]


def test_models_keep_the_same_held_out_rows_and_bytes(tmp_path, tiny_model, tokenizer_model):
    terse = tiny_tokenizer()
    terse.add_tokens(["xxxx", "yy"])
    models = [tiny_model("gpt2"), tiny_model("llama"), tokenizer_model(terse)]
    source = write(tmp_path / "a.json", [row(4, 4), row(12, 1)])
    gpt2, llama, other = map(Dataset, prepare_data(*source, models, 10))
    assert [data.scored_bytes("eval", 10).tolist() for data in (gpt2, llama, other)] == [[4]] * 3
    assert gpt2.fingerprint == llama.fingerprint == other.fingerprint
    assert gpt2.tokenizer_fingerprint == llama.tokenizer_fingerprint != other.tokenizer_fingerprint
    assert len(Dataset(prepare_data(*source, models[2:], 10)[0]).scoring("eval", 10)) == 2


@pytest.mark.parametrize("shape", ["prompt", "text", "chat"])
def test_two_tokenizers_are_scored_on_the_same_text_of_rows_that_are_cut(
    tmp_path, tiny_model, tokenizer_model, decoded, shape
):
    terse = tiny_tokenizer()
    terse.add_tokens(["xyz", "yy", "中1", "zzzzz"])
    rng = random.Random(0)
    texts = [
        "".join(rng.choices(["xyz", "yy", "中1", "zzzzz", "7"], k=rng.randint(3, 40))) for _ in range(30)
    ]
    turns = [
        [{"role": r, "content": c} for r, c in [("user", "q"), ("assistant", text)] * 2] for text in texts
    ]
    rows = {
        "prompt": [{"prompt": "0", "completion": text} for text in texts],
        "text": [{"text": text} for text in texts],
        "chat": [{"messages": messages} for messages in turns],
    }[shape]
    source = write(tmp_path / "a.json", rows)
    both = list(map(Dataset, prepare_data(*source, [tiny_model(), tokenizer_model(terse)], 60)))
    plain, other = (
        [decoded(data, example)[1].replace(END, "") for example in data.scoring("eval", 60)] for data in both
    )
    assert plain == other
    assert len(plain) == 30
    assert all(data.describe(0, 60, "all")["splits"]["eval"]["cut"] > 5 for data in both)
    sizes = [data.scored_bytes("eval", 60).tolist() for data in both]
    assert sizes[0] == sizes[1]
    # A whole answer's size leaves out the space that the chat template puts before it.
    assert sizes[0] == pytest.approx([len(text.encode()) for text in plain], abs=2 * (shape == "chat"))


def test_the_cache_is_keyed_by_content_and_not_by_path(tmp_path, tiny_model):
    def folder(name, rows, max_length=64, **settings):
        spec, base = write(tmp_path / name, rows)
        return prepare_data(spec.model_copy(update=settings), base, [tiny_model()], max_length)[0]

    first = folder("a.json", [row(3, 1)])
    made = (first / "data.json").stat().st_ino
    assert folder("moved/b.json", [row(3, 1)]) == first
    assert (first / "data.json").stat().st_ino == made
    changed = folder("a.json", [row(1, 3)]), folder("a.json", [row(3, 1)], completion="{prompt}")
    longer = folder("a.json", [row(3, 1)], 65)
    assert len({first, longer, *changed}) == 4
    assert len({Dataset(path).fingerprint for path in (first, longer, *changed)}) == 3


def test_preparing_twice_at_once_makes_one_folder_once(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("SWEEPWRIGHT_CACHE", str(tmp_path / "cache"))
    source, models = write(tmp_path / "a.json", NUMBERED), [tiny_model()]

    def prepare(_):
        (folder,) = prepare_data(*source, models, 64)
        return folder, (folder / "data.json").stat().st_ino

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(prepare, range(2))
    assert first == second
    assert [path for path in (tmp_path / "cache/data").iterdir() if path.is_dir()] == [first[0]]


def test_cached_and_moved_data_is_read_without_heavy_imports(tmp_path, tiny_model):
    spec, base = write(tmp_path / "a.json", NUMBERED)
    (folder,) = prepare_data(spec, base, [tiny_model()], 64)
    shutil.copytree(folder, tmp_path / "moved")
    script = f"""
import sys
from pathlib import Path
from trainables.data.finetune.prepare import DataSpec, prepare_data
from trainables.models.source import ModelSource
from trainables.data.finetune.store import Dataset
model = ModelSource(name="tiny", path={str(tiny_model().path)!r})
print(prepare_data(DataSpec(train="a.json", eval="a.json"), Path({str(base)!r}), [model], 64)[0])
print(Dataset({str(tmp_path / "moved")!r}).questions("eval")[199].prompt)
print(*{{"torch", "transformers", "datasets"}} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == [str(folder), "199"]


def test_each_file_of_a_folder_has_its_own_shape(tmp_path, tiny_model):
    write(tmp_path / "all/a.json", [{"instruction": "Q", "output": "A"}])
    (tmp_path / "all/b.csv").write_text("Title\nQuestion;Answer\nQ;B\n")
    data = Dataset(prepare_data(DataSpec(train="all", eval="all"), tmp_path, [tiny_model()], 256)[0])
    assert [question.reference for question in data.questions("eval")] == ["A", "B"]


def test_the_public_chat_and_alpaca_files_need_only_their_paths(public_data, tiny_model, decoded):
    paths = [*public_data.glob("chat/*.json*"), *public_data.glob("alpaca/*.json")]
    assert len(paths) == 5
    for path in paths:
        data = Dataset(prepare_data(DataSpec(train=str(path)), public_data, [tiny_model()], 1024)[0])
        assert any(decoded(data, example)[1].endswith(END) for example in data.training(1024, "completion"))
        assert len(data.questions("eval")) == len(data.scoring("eval", 1024)) > 0
