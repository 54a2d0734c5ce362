"""Call a function in a child process, so that it cannot hang or crash a trial.

A thread would not do: a parser or a regular expression that backtracks never gives Python control back.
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
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from trainables.scoring.grading import Unscorable


class ChildEnded(Exception):
    """The call overran its time, or its process died."""


class Child:
    """It starts at the first call, is kept between calls, and ends when its parent does."""

    def __init__(self, purpose: str, environment: Mapping[str, str] | None = None) -> None:
        self._purpose, self._environment = purpose, environment or {}
        self._process: subprocess.Popen[str] | None = None
        self._parent = os.getpid()
        self._one_at_a_time = threading.Lock()
        atexit.register(self.end)

    def process(self) -> subprocess.Popen[str]:
        if self._process is None or self._parent != os.getpid() or self._process.poll() is not None:
            self.end()
            self._parent = os.getpid()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **self._environment},
                text=True,
            )
        return self._process

    def call(self, function: Callable[..., Any] | str, *arguments: object, seconds: float | None) -> Any:
        """`function(*arguments)`, by way of JSON. Raises `Unscorable` if it does.

        A function given as `"module:name"` is imported by the child alone.
        """
        name = function if isinstance(function, str) else f"{function.__module__}:{function.__name__}"
        request = json.dumps([name, arguments, seconds]) + "\n"
        with self._one_at_a_time:
            child, started, reply = self.process(), "", ""
            assert child.stdin is not None
            assert child.stdout is not None
            try:
                with suppress(BrokenPipeError):
                    child.stdin.write(request)
                    child.stdin.flush()
                started, reply = child.stdout.readline(), child.stdout.readline()
            finally:
                if not reply:  # after an interrupt too, or the next call would read this one's reply
                    self.end()
        if not started:
            raise RuntimeError(f"The process that {self._purpose} did not start. Its error is printed above.")
        if not reply:
            raise ChildEnded
        value, reason = json.loads(reply)
        if reason:
            raise Unscorable(reason)
        return value

    def end(self) -> None:
        process, self._process = self._process, None
        if process and self._parent == os.getpid():  # a fork must leave its parent's child alone
            with suppress(BrokenPipeError), process:
                process.kill()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    logging.getLogger("sqlglot").disabled = True  # it would print every odd prediction
    with os.fdopen(os.dup(0)) as requests, os.fdopen(os.dup(1), "w") as replies:
        # What the function reads or prints must not get among the requests and the replies.
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(2, 1)
        for line in requests:
            name, arguments, seconds = json.loads(line)
            function = pkgutil.resolve_name(name)
            print("started", file=replies, flush=True)
            if seconds:
                # This watchdog is a thread in C, so it also ends code that never returns to Python.
                faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            try:
                reply = [function(*arguments), None]
            except Unscorable as reason:
                reply = [None, str(reason)]
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
