import json

import pytest

from trainables.data.finetune.prepare import prepare_data
from trainables.data.finetune.store import Dataset
from trainables.data.spec import DataSpec


@pytest.fixture
def prepared(tmp_path, tiny_model):
    """`prepared(rows)` gives a `Dataset` whose train and eval splits both hold all of `rows`."""

    def prepare(rows, model=None, max_length=256, **settings):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        spec = DataSpec(**{"train": "rows.jsonl", "eval": "rows.jsonl", **settings})
        (folder,) = prepare_data(spec, tmp_path, [model or tiny_model()], max_length)
        return Dataset(folder)

    return prepare


@pytest.fixture
def tokenizer_model(tmp_path_factory):
    """Saves a tokenizer, by default the tiny one, as a model's folder."""
    from tests.tiny import tiny_tokenizer
    from trainables.models.source import ModelSource

    def save(tokenizer=None, chat_template=None):
        folder, tokenizer = tmp_path_factory.mktemp("tokenizer"), tokenizer or tiny_tokenizer()
        tokenizer.chat_template = chat_template
        tokenizer.save_pretrained(folder)
        return ModelSource(name=folder.name, path=folder)

    return save


@pytest.fixture
def decoded():
    """The whole text of an example, and the text that carries loss."""
    from tokenizers import Tokenizer

    def decode(data, example):
        tokenizer = Tokenizer.from_file(str(data.tokenizer_dir / "tokenizer.json"))
        both = example.ids, example.ids[example.supervised]
        return tuple(tokenizer.decode(ids.tolist(), skip_special_tokens=False) for ids in both)

    return decode
