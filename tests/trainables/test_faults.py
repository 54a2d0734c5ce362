"""Errors as the libraries really raise them."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from trainables.faults import is_disk_full, is_out_of_memory
from trainables.training.checkpoints import write_state

FULL = Path("/dev/full")


@pytest.mark.skipif(not FULL.exists(), reason="needs Linux's /dev/full")
@pytest.mark.parametrize("writer", ["python", "checkpoint", "copytree"])
def test_a_full_disk_is_known_under_whatever_wraps_it(tmp_path, writer):
    (tmp_path / "from").mkdir()
    (tmp_path / "from" / "writing.partial").write_text("x")
    (tmp_path / "writing.partial").symlink_to(FULL)
    write = {
        "python": lambda: FULL.write_text("x"),
        "checkpoint": lambda: write_state(tmp_path / "a.pt", {"a": torch.ones(10**5)}),
        "copytree": lambda: shutil.copytree(tmp_path / "from", tmp_path, dirs_exist_ok=True),
    }[writer]
    with pytest.raises(OSError) as raised:  # noqa: PT011
        write()
    assert is_disk_full(raised.value)


def test_the_words_alone_make_no_fault(tmp_path):
    assert not is_disk_full(ValueError("a row reads: No space left on device"))
    assert not is_out_of_memory(ValueError("a row reads: out of memory"))
    with pytest.raises(Exception, match="No such file") as raised:
        save_file({"a": torch.ones(1)}, tmp_path / "absent" / "a.safetensors")
    assert not is_disk_full(raised.value)
