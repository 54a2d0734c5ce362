"""Where the MLflow store is, and a client that neither phones home nor waits for minutes."""

import logging
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from sweeps.folder.storage import Storage
from sweeps.resources.ray_job import refuse_within_upload
from trainables.errors import InputError, without_secrets
from trainables.storage.cache import cached_folder

_SQLITE = "sqlite:///"
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_UPLOAD_SECONDS, _SLOWEST_BYTES_PER_SECOND = 300, 2_000_000
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # By default one call to a server that is down blocks for four minutes. We retry whole rounds instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    _TIMEOUT: "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def own_store(folder: Path) -> str:
    # SQLAlchemy reads ? as the start of options, and decodes %.
    return _SQLITE + str(folder.resolve() / "mlflow.db").replace("%", "%25").replace("?", "%3F")


def store_uri(given: str | None, storage: Storage, base: Path, key: str) -> str:
    if given is None:
        return own_store(storage.folder)
    if given.startswith(_SQLITE):
        path = base / given.removeprefix(_SQLITE)
        refuse_within_upload(path, f"{key} {given}", "Give a server, or a full path on the head.")
        return _SQLITE + str(path)
    if "://" not in given and not given.startswith("databricks"):
        raise InputError(f"{key}: {given} is not a URI. Give http://HOST:PORT or sqlite:///FILE.")
    if storage.uri and not given.startswith(("http", "databricks")):
        raise InputError(
            f"{key}: a bare database keeps its artifacts in the sweep's folder, and {storage} is remote. "
            "Give an MLflow server that uses this database."
        )
    return given


def artifact_root(uri: str, folder: Path) -> str | None:
    """A server keeps artifacts itself. With a bare database MLflow would put them in ./mlruns."""
    if uri.startswith(("http", "databricks")):
        return None
    beside = Path(unquote(uri.removeprefix(_SQLITE))).parent if uri.startswith(_SQLITE) else folder.resolve()
    return (beside / "mlartifacts").as_uri()


def link_artifacts(folder: Path, weights: str, location: str, name: str) -> bool:
    """Log a trial's model by hard links, if `location` is in the sweep's folder. False: copy it."""
    source, target = folder / weights, Path(unquote(location.removeprefix("file://")), name).resolve()
    if not location.startswith("file://") or not target.is_relative_to(folder.resolve() / "mlartifacts"):
        return False
    shutil.rmtree(target, ignore_errors=True)  # of a call that was cut off
    try:
        shutil.copytree(source, target, copy_function=_link_if_weights)
    except OSError:  # a file system without links
        shutil.rmtree(target, ignore_errors=True)
        return False
    return True


def _link_if_weights(source: str, target: str) -> None:
    """People edit a configuration in place, and that should not reach MLflow's copy."""
    (os.link if source.endswith(".safetensors") else shutil.copyfile)(source, target)


@contextmanager
def patience_for(upload: Path) -> Iterator[None]:
    """A server that passes a file on to S3 is silent until it has. MLflow has one timeout for all calls."""
    usual = os.environ.setdefault(_TIMEOUT, QUIET[_TIMEOUT])
    largest = max((file.stat().st_size for file in upload.rglob("*")), default=0)
    os.environ[_TIMEOUT] = str(max(int(usual), _UPLOAD_SECONDS + largest // _SLOWEST_BYTES_PER_SECOND))
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = usual


def public_uri(uri: str) -> str:
    """What may be stored of it: no user, password or options."""
    return uri if uri.startswith(_SQLITE) else re.sub(r"://[^/]*@", "://", uri).partition("?")[0]


def import_mlflow() -> Any:
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return mlflow


def client_for(uri: str) -> Any:
    return import_mlflow().MlflowClient(uri)


def create_own_store(folder: Path) -> None:
    """A copy of an empty store from the cache: making one takes seconds, and a kill leaves it half made.

    One that an older MLflow made is brought to this one's schema, which would otherwise refuse to open it.
    """
    database = folder / "mlflow.db"
    empty = cached_folder(
        "empty-mlflow-v1",
        metadata.version("mlflow"),
        lambda new: client_for(own_store(new)).search_experiments(max_results=1),
    )
    if not database.exists():
        shutil.copyfile(empty / "mlflow.db", folder / ".mlflow.db.partial").replace(database)
    elif _schema_of(database) not in (None, _schema_of(empty / "mlflow.db")):
        command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", own_store(folder)]
        subprocess.run(command, env=os.environ | QUIET, capture_output=True)  # opening it tells of a failure


def _schema_of(database: Path) -> str | None:
    with closing(sqlite3.connect(database)) as connection, suppress(sqlite3.OperationalError):
        return str(connection.execute("SELECT version_num FROM alembic_version").fetchone())
    return None


def describe_failure(error: Exception) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    found = re.search(r"Connection refused|timed out|Name or service not known|error code \d+", text)
    return found[0] if found else without_secrets(text)[:300]


def check_store(uri: str, key: str, remedy: str) -> None:
    try:
        client_for(uri).search_experiments(max_results=1)
    except Exception as error:  # each kind of store has errors of its own
        raise InputError(
            f"{key} {without_secrets(uri)} cannot be used: {describe_failure(error)}. {remedy}"
        ) from error


def follow_move(folder: Path) -> None:
    """MLflow stores absolute paths to artifacts. Point them at where the folder is now."""
    database, root = folder / "mlflow.db", (folder.resolve() / "mlartifacts").as_uri()
    if not database.exists():
        return
    columns = [
        ("runs", "artifact_uri"),
        ("logged_models", "artifact_location"),
        ("model_versions", "source"),
        ("model_versions", "storage_location"),
        ("experiments", "artifact_location"),
    ]
    with closing(sqlite3.connect(database)) as connection, connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'logged_models'").fetchone():
            return  # cut off while it was being made; MLflow completes it
        stored = connection.execute("SELECT artifact_location FROM experiments").fetchall()
        for old in {old for (old,) in stored if old.endswith("/mlartifacts")} - {root}:
            for table, column in columns:
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, root))
