"""Checks that the driver runs on a cluster's nodes before it trains on them."""

import contextlib
import socket
import uuid
from pathlib import Path
from urllib.parse import urlsplit

from trainables.errors import InputError
from trainables.hardware.gpus import Gpu, smallest_gpu, unusable
from trainables.settings import Device, Precision
from trainables.storage.remote import Remote, is_uri


def hardware_here(device: Device) -> tuple[Precision, Gpu | None] | str:
    """Return what `precision: auto` means on this node and its GPU, or a text saying why it is unusable."""
    from trainables.hardware.detection import native_precision

    try:
        gpu = smallest_gpu() if device == "cuda" else None
    except InputError as error:
        return str(error)
    if device == "cuda" and gpu is None:
        return str(unusable("it finds no CUDA device"))
    return native_precision(device), gpu


def reach(where: str, marker: str, server: str | None) -> tuple[str | None, bool]:
    """Return this node's problem with the storage, if any, and whether it reaches the tracking server."""
    return _storage_problem(where, marker), server is None or connects(server)


def _storage_problem(where: str, marker: str) -> str | None:
    """Say why this node cannot read the driver's file `marker` in `where` or write beside it, or None."""
    reply = f"{marker}-{uuid.uuid4().hex}"
    try:
        if is_uri(where):
            remote = Remote(where)
            if remote.read(marker) is None:
                return "it finds another store there, without the driver's files"
            remote.write(reply, b"")
            remote.remove(reply)
        elif Path(where, marker).exists():
            Path(where, reply).touch()
            Path(where, reply).unlink()
        else:
            return "it does not share that folder with the head"
    except OSError as error:
        return str(error)
    return None


def connects(server: str) -> bool:
    address = urlsplit(server)
    port = address.port or (443 if address.scheme == "https" else 80)
    with contextlib.suppress(OSError), socket.create_connection((address.hostname, port), timeout=5):
        return True
    return False
