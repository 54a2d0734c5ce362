"""From a URL to its file system: Arrow's own for S3 and Google Cloud Storage, else fsspec's.

Azure is fsspec's too, since Arrow's empties a file before it writes it, and a kill would lose the results.
"""

import os
import re
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from trainables.errors import InputError, without_secrets

# pathlib makes s3:/bucket of s3://bucket.
URI = re.compile(r"(\w{2,}):/+(.*)")
# These stores have no folders, and show a file only once it is whole.
OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"}
_OF_THIS_MACHINE = {"file", "local"}


def checked_uri(text: str) -> str:
    """Normalize a URL. It is stored and shown, so one that holds a password or options is refused."""
    found = URI.fullmatch(text)
    if not found or not found[2]:
        raise InputError(f"{without_secrets(text)}: give a path, or a URL such as s3://BUCKET/FOLDER.")
    scheme, rest = found[1].lower(), found[2].rstrip("/")
    uri = f"{scheme}://{'/' * (scheme in _OF_THIS_MACHINE)}{rest}"
    host = rest.partition("/")[0]
    if scheme == "s3" and ("@" in host or ":" in host or "?" in rest):
        raise InputError(
            "An s3:// address holds a bucket and a folder alone. Give the rest in the environment: "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
        )
    if "?" in rest or ":" in host.rpartition("@")[0]:
        raise InputError(
            f"A {scheme}:// address is stored with the sweep, so it takes no password or options. "
            f"Give them in the environment, such as FSSPEC_{scheme.upper()}_PASSWORD."
        )
    if scheme == "memory":
        raise InputError(f"{uri} lives in one process, and a sweep has several. Give a folder.")
    return uri


def connect(uri: str) -> tuple[Any, str]:
    """Return a URL's Arrow file system, and its path within that."""
    from pyarrow import fs

    scheme, _, path = uri.partition("://")
    if scheme == "s3":
        return _s3(urlsplit(uri).netloc), path
    if scheme in ("gs", "gcs"):
        return _gcs(), path
    import fsspec

    if scheme not in fsspec.available_protocols():
        raise InputError(f"{uri}: no file system is known as {scheme}. Try s3://, gs:// or az://.")
    try:
        files, path = fsspec.url_to_fs(uri)
    except ImportError as error:
        raise InputError(f"{uri} needs another package: {error}") from None
    files.dircache.use_listings_cache = False  # other processes write there too
    return fs.PyFileSystem(fs.FSSpecHandler(files)), path.rstrip("/")


def modified_ns(files: Any, file: Any) -> int:
    """Return a file's modification time, asking fsspec for it if the listing lacks it, as most do.

    A file whose time is unknown counts as changed just now.
    """
    if file.mtime_ns is not None:
        return int(file.mtime_ns)
    with suppress(NotImplementedError, FileNotFoundError):
        return int(files.handler.fs.modified(file.path).timestamp()) * 10**9
    return time.time_ns()


def _s3(bucket: str) -> Any:
    from pyarrow import fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=6),
        connect_timeout=5,
        request_timeout=60,
        allow_delayed_open=True,  # a small file then takes one request, not three
    )


def _gcs() -> Any:
    from pyarrow import fs

    emulator = urlsplit(os.environ.get("STORAGE_EMULATOR_HOST", ""))  # as Google's Python libraries read it
    return fs.GcsFileSystem(
        anonymous=bool(emulator.netloc),
        endpoint_override=emulator.netloc or None,
        scheme=emulator.scheme or None,
        retry_time_limit=timedelta(seconds=30),  # by default, 15 minutes
    )
