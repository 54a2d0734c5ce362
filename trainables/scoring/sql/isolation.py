"""Call a function in a child process, so that no SQL can hang or crash a trial.

Parsers backtrack, one SQLite instruction can take minutes, and SQLite's limit on memory holds for a whole
process. The child is kept between calls, and ends when its parent does.
"""

import atexit
import faulthandler
import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from trainables.scoring.grading import Unscorable

# A last resort. Counted limits come first, so that a score does not depend on how busy the machine is.
SECONDS = 10.0
_one_at_a_time = threading.Lock()


def isolated(function: Callable[..., Any], *arguments: object) -> Any:
    """`function(*arguments)`, by way of JSON. Raises `Unscorable` if it does, or overruns, or dies."""
    request = json.dumps([f"{function.__module__}:{function.__name__}", arguments, SECONDS]) + "\n"
    with _one_at_a_time:
        if _child().poll() is not None:
            _end_child()
        child, started, reply = _child(), "", ""
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            with suppress(BrokenPipeError):
                child.stdin.write(request)
                child.stdin.flush()
            started, reply = child.stdout.readline(), child.stdout.readline()
        finally:
            if not reply:  # after an interrupt too, or the next call would read this one's reply
                _end_child()
    if not started:
        raise RuntimeError("The process that scores SQL did not start. Its error is printed above.")
    value, reason = json.loads(reply) if reply else (None, "it passes the limits on time or memory")
    if reason:
        raise Unscorable(reason)
    return value


@cache
def _child() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        text=True,
    )


@atexit.register
def _end_child() -> None:
    if _child.cache_info().currsize:
        with suppress(BrokenPipeError), _child() as child:
            child.kill()
        _child.cache_clear()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    logging.getLogger("sqlglot").disabled = True  # it would print every odd prediction
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for line in sys.stdin:
            name, arguments, seconds = json.loads(line)
            function = pkgutil.resolve_name(name)
            print("started", flush=True)
            # This watchdog is a thread in C, so it also ends code that never returns to Python.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            try:
                reply = [function(*arguments), None]
            except Unscorable as reason:
                reply = [None, str(reason)]
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
