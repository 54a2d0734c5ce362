"""Tables and functions that are passed in Python."""

import threading

import datasets
import pandas as pd
import pytest

from sweeps.config.objects import Objects
from sweeps.config.sweep_file import read_sweep
from sweeps.drafting.sources import read_or_draft
from tests.jobs import write_intents
from trainables.data.readers.sources import read_rows
from trainables.errors import InputError
from trainables.extensions.fingerprint import fingerprint
from trainables.extensions.user_code import load


def rows_of(table, base):
    return [row for _, row in read_rows(Objects(base).named(table), base)]


def test_a_frame_keeps_its_values_and_its_named_index(tmp_path):
    columns = {"text": ["é\u2028\n=1", 7], "stars": [3, None], "chat": [[{"role": "user"}], []]}
    frame = pd.DataFrame(columns, index=pd.Index([2**53 + 1, 5], name="ticket"))
    first, second = rows_of(frame, tmp_path)
    assert first == {"ticket": 2**53 + 1, "text": "é\u2028\n=1", "stars": 3, "chat": [{"role": "user"}]}
    assert repr(first["stars"]) == "3"
    assert second == {"ticket": 5, "text": 7, "stars": None, "chat": []}


def test_a_dataset_is_read_as_it_was_selected_with_its_labels_names(tmp_path):
    table = datasets.Dataset.from_dict({"text": list("abc"), "label": ["no", "yes", "no"]})
    chosen = table.class_encode_column("label").select([2, 1])
    assert rows_of(chosen, tmp_path) == [{"text": "c", "label": "no"}, {"text": "b", "label": "yes"}]


def test_equal_tables_share_a_path_in_a_sweep_or_an_override(tmp_path):
    def path_of(text):
        table = pd.DataFrame({"text": [text]})
        content = {"model": "m", "data": {"train": table}, "arms": {"a": {}}}
        data = read_sweep(content, {"data.eval": table}).sweep.data
        assert data.train == data.eval
        return data.train

    assert path_of("a") == path_of("a") != path_of("b")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "more than one column named a"),
        (datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset(), "streamed"),
        (lambda lock=threading.Lock(): lock, "function cannot be sent"),  # noqa: B008
    ],
)
def test_what_cannot_be_passed_is_named(tmp_path, value, message):
    with pytest.raises(InputError, match=message):
        Objects(tmp_path).named(value)


def test_a_function_counts_as_edited_when_what_it_uses_changes_and_not_when_its_cell_runs_again(tmp_path):
    def passed(cell, factor):
        scope = {"__name__": "__main__", "FACTOR": factor}
        exec(compile("def grade(x):\n    return FACTOR * x", f"<ipython-input-{cell}-ab>", "exec"), scope)
        name = Objects(tmp_path).named(scope["grade"])
        assert load(name, tmp_path)(2) == 2 * factor
        return name, fingerprint(name, tmp_path)

    first, again, edited = passed(1, 3), passed(2, 3), passed(3, 4)
    assert first == again
    assert (first[0] == edited[0], first[1] == edited[1]) == (True, False)


def test_functions_of_one_name_stay_apart_and_an_importable_one_keeps_its_name(tmp_path):
    *lambdas, importable = Objects(tmp_path).named([lambda: 1, lambda: 2, fingerprint])
    assert [load(name, tmp_path)() for name in lambdas] == [1, 2]
    assert importable == "trainables.extensions.fingerprint:fingerprint"


@pytest.mark.parametrize("read", [pd.read_csv, datasets.Dataset.from_csv])
def test_a_table_alone_gives_the_sweep_that_its_file_gives(tiny_model, tmp_path, read):
    file, overrides = str(write_intents(tmp_path / "intents.csv")), {"model": str(tiny_model().path)}
    of_table, of_file = (read_or_draft(source, overrides).sweep for source in (read(file), file))
    own = {"name": True, "data": {"train"}}
    assert of_table.model_dump(exclude=own) == of_file.model_dump(exclude=own)
