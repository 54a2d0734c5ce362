import tarfile
from pathlib import Path

import pytest
from huggingface_hub import constants

RELEASES = sorted(Path(__file__).parent.glob("format-*.tar.xz"))


@pytest.fixture(params=RELEASES, ids=lambda archive: archive.name.partition(".")[0])
def released(request, tmp_path, monkeypatch):
    """The current folder, holding what `write_fixtures.py` had a release write."""
    folder = tmp_path / "copied"
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
    return folder
