"""The command and its driver, forked from a process that has imported their libraries, to save 15 seconds."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def _forking_the_driver(popen):
    def start(command, **options):
        def become_driver():  # Popen has set up its streams and session, and would now start a new Python
            try:
                os.closerange(3, 1024)
                os.environ.clear()
                os.environ.update(options["env"])
                sys.stdin = open(0)  # noqa: SIM115  (multiprocessing has put /dev/null there)
                sys.argv = command[3:]
                process.main()
            finally:
                os._exit(1)

        return popen(command, **options, preexec_fn=become_driver)

    from sweeps.driver import process

    return start


def _run(arguments, cwd, environment, streams):
    from huggingface_hub import constants

    from sweeps.commands.cli import main
    from sweeps.driver import launch

    os.environ.clear()
    os.environ.update(environment)
    constants.HF_HUB_CACHE = environment.get("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    os.chdir(cwd)
    for number, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    launch.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _forking_the_driver(subprocess.Popen)})
    sys.argv = ["sweepwright", *arguments]
    main()


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, cwd, environment):
        self._streams = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        names = [stream.name for stream in self._streams]
        self._process = _CONTEXT.Process(target=_run, args=(arguments, cwd, environment, names), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("sweepwright", timeout)
        return tuple(Path(stream.name).read_text() for stream in self._streams)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
