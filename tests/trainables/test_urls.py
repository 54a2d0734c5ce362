"""Folders and data behind fsspec. S3 is tested with the cluster."""

import os

import pytest

from trainables.data.readers.sources import read_rows
from trainables.errors import InputError
from trainables.storage.remote import Remote


def test_files_are_written_listed_read_and_removed(tmp_path):
    remote = Remote(f"file://{tmp_path}/not yet/50% there")
    assert (remote.list(), remote.read("a"), remote.has("a")) == ({}, None, False)
    (tmp_path / "local").write_bytes(b"four")
    remote.upload(tmp_path / "local", "deep/er/a.gz")
    for content in (b"old", b"new!!"):
        remote.write("b", content)
    assert (tmp_path / "not yet/50% there/deep/er/a.gz").read_bytes() == b"four"
    assert {name: size for name, (size, _) in remote.list().items()} == {"deep/er/a.gz": 4, "b": 5}
    assert list(remote.list("b")) == ["b"]
    remote.download("b", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == remote.read("b") == b"new!!"
    remote.remove("b")
    remote.remove("b")
    assert list(remote.list()) == ["deep/er/a.gz"]


def test_data_at_a_url_is_fetched_again_when_it_has_changed(tmp_path):
    for time, word in enumerate(["old", "new"], 1):
        (tmp_path / "rows.txt").write_text(word)
        os.utime(tmp_path / "rows.txt", (time, time))
        assert [row for _, row in read_rows(f"local://{tmp_path}/rows.txt", tmp_path)] == [{"text": word}]


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("sftp://ada:secret@localhost/runs", "no password"),
        ("gs://bucket/runs?token=secret", "no password or options"),
        ("s3://key:secret@bucket/runs", "AWS_ACCESS_KEY_ID"),
        ("s4://bucket/runs", "no file system is known as s4"),
        ("memory://runs", "one process"),
        ("dropbox://runs", "needs another package"),
    ],
)
def test_an_address_that_cannot_serve_is_refused_without_its_secret(uri, message):
    with pytest.raises(InputError, match=message) as refusal:
        Remote(uri)
    assert "secret" not in str(refusal.value)
