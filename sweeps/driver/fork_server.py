"""A process that imports a trial's libraries once, while the sweep is checked, and forks Ray's workers.

Ray would start each from nothing once it is up, and each would spend seconds on the same imports.
"""

import contextlib
import ctypes
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from threadpoolctl import threadpool_limits

from sweeps.driver import fork_client
from trainables.runners.worker import import_before_fork, importing

_SOCKET = "fork"
_CUDA_NOT_INITIALIZED = 3
_PR_SET_PDEATHSIG = 1


def start_fork_server(scratch: Path) -> None:
    """Start the fork server, but only on Linux, since such a fork is not safe elsewhere.

    Call this from the main thread, before any other thread exists.
    """
    if sys.platform != "linux":
        return
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(scratch / _SOCKET))
        listener.listen()  # those who come early wait here
        parent = os.getpid()
        if not os.fork():
            try:
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                if os.getppid() == parent:  # else it has died before that call
                    _serve(listener)
            finally:
                os._exit(1)


def forking_runtime_env(scratch: Path) -> dict[str, str]:
    """Return the `runtime_env` that has Ray get its workers from the fork server, if one was started."""
    if not (scratch / _SOCKET).exists():
        return {}
    client = [sys.executable, "-P", "-S", fork_client.__file__, str(scratch / _SOCKET)]
    return {"py_executable": shlex.join(client)}


def _serve(listener: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with importing():
            import_before_fork()
        obstacle = _gpu_obstacle()
    except Exception as error:  # a worker meets it again, and reports it
        obstacle = f"importing the libraries raised {type(error).__name__}"
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no child is waited for
    while True:
        with listener.accept()[0] as client:
            if not os.fork():
                listener.close()
                _become(client, obstacle)


def _gpu_obstacle() -> str | None:
    """Return why a forked worker might be unable to use the GPU, or None if it can.

    No forked process can use a GPU whose driver its parent has set up.
    """
    import torch

    if torch.version.hip:
        return "ROCm may not survive a fork"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    untouched = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_NOT_INITIALIZED
    return None if untouched else "importing the libraries has set up CUDA"


def _become(client: socket.socket, obstacle: str | None) -> NoReturn:
    """Run the client's script as if in the client's process."""
    status = 1
    try:
        streams = socket.recv_fds(client, 1, 3)[1]
        request = json.loads(client.makefile("rb").readline())
        if not obstacle:
            _take_place_of(request["pid"], streams, request["environment"])
        client.sendall(f"{obstacle or fork_client.FORKED}\n".encode())
        if not obstacle:
            threading.Thread(target=_end_with, args=(client,), daemon=True).start()
            sys.argv = request["command"]
            runpy.run_path(sys.argv[0], run_name="__main__")
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def _take_place_of(pid: int, streams: list[int], environment: dict[str, str]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.update(environment)
    # NumPy's BLAS read this when it was loaded, before the threads were decided.
    threadpool_limits(int(os.environ.get("OMP_NUM_THREADS", 0)) or None, "blas")
    os.setpgid(0, os.getpgid(pid))  # Ray may end a worker's whole group
    with contextlib.suppress(OSError):  # Ray has the kernel end a worker first when memory runs out
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{pid}/oom_score_adj").read_text())


def _end_with(client: socket.socket) -> None:
    with contextlib.suppress(OSError):
        client.recv(1)
    os._exit(1)
