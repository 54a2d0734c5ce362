"""Ray runs this in place of Python. It has the fork server run the worker, and waits for that to end.

    python -P -S fork_client.py SOCKET WORKER_SCRIPT ARGUMENT...

It runs without site-packages, to start in milliseconds, so it can import nothing of ours.
"""

import json
import os
import socket
import sys
from itertools import dropwhile

FORKED = "forked"


def _ask(address: str, command: list[str]) -> str:
    """Ask the server to fork a worker, and return `FORKED` once that has ended.

    If the server cannot fork one, return the reason at once.
    """
    request = {"pid": os.getpid(), "command": command, "environment": dict(os.environ)}
    with socket.socket(socket.AF_UNIX) as server, server.makefile(encoding="utf-8") as answers:
        try:
            server.connect(address)
            socket.send_fds(server, [b" "], [0, 1, 2])
            server.sendall(json.dumps(request).encode() + b"\n")
            answer = answers.readline().strip()
        except OSError:
            answer = ""
        if answer == FORKED:
            answers.read()
    return answer or "the fork server has ended"


def main() -> None:
    address, *arguments = sys.argv[1:]
    # Any flags for Python are the driver's own, which the server has too.
    answer = _ask(address, list(dropwhile(lambda word: word.startswith("-"), arguments)))
    if answer != FORKED:
        environment = os.environ | {"SWEEPWRIGHT_NOT_FORKED": answer}
        os.execve(sys.executable, [sys.executable, *arguments], environment)


if __name__ == "__main__":
    main()
