"""Running under `ray job submit`: knowing that we are, and what its working directory is no place for."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sweeps.config.sweep import Resources
from trainables.errors import InputError, MissingFileError

_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def in_job() -> bool:
    return _JOB_VARIABLE in os.environ


def cluster_address(resources: Resources) -> str | None:
    """Of the Ray cluster to join. None: the sweep starts a Ray of its own."""
    return resources.address or ("auto" if in_job() else None)


def job_runtime_env() -> dict[str, Any]:
    return json.loads(os.environ.get(_JOB_VARIABLE, "{}")).get("runtime_env") or {}


def within_upload(path: Path) -> Path | None:
    """`path` from the job's working directory, which each node has in a place of its own, if it is in it."""
    if job_runtime_env().get("working_dir") and path.resolve().is_relative_to(Path.cwd().resolve()):
        return path.resolve().relative_to(Path.cwd().resolve())
    return None


def refuse_within_upload(path: Path, what: str, remedy: str) -> None:
    if within_upload(path):
        raise InputError(f"{what} is inside the job's working directory, which Ray deletes. {remedy}")


@contextmanager
def explaining_missing_files() -> Iterator[None]:
    try:
        yield
    except MissingFileError as error:
        if not job_runtime_env().get("working_dir"):
            raise
        raise InputError(
            f"{error}\nIf it is on your machine, it did not arrive: ray job submit uploads only the working "
            "directory, less what .gitignore, .rayignore and the runtime environment's excludes name. "
            "Submit with RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1, or put large data on S3 or a shared folder."
        ) from error
