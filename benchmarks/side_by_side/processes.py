"""Starting a tool, and measuring it from outside, in the same way whichever tool it is."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from huggingface_hub.constants import HF_HOME

ROOT = Path(__file__).parents[2]
PEER_LIBRARIES = Path(sys.prefix, "bench-peers")
# Bytecode is cached, as it is for an installed package.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HOME": HF_HOME, "PYTHONDONTWRITEBYTECODE": ""}
FOR_PEERS = OFFLINE | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(PEER_LIBRARIES)]),
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_WATCH_SECONDS = 0.5


class Process:
    """`python -m MODULE ARGUMENT...`, with its output in `log`."""

    def __init__(self, arguments: list, log: Path, environment: dict[str, str]) -> None:
        self._log, self._stopped = log, False
        self.started_at = time.time()
        with log.open("w") as output:
            self._child = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.pid = self._child.pid

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            os.kill(self.pid, signal.SIGTERM)

    def wait(self, watch: Callable[[], None] | None = None) -> dict:
        """The peak is the kernel's count, which every tool resets when its model is ready."""
        while True:
            pid, status, usage = os.wait4(self.pid, os.WNOHANG if watch else 0)
            if pid:
                break
            watch()
            time.sleep(_WATCH_SECONDS)
        seconds = time.time() - self.started_at
        self._child.returncode = os.waitstatus_to_exitcode(status)
        if self._child.returncode and not self._stopped:
            last = "\n".join(self._log.read_text(errors="replace").splitlines()[-15:])
            raise RuntimeError(f"Exit status {self._child.returncode}. {self._log} ends:\n{last}")
        return {"started_at": self.started_at, "seconds": seconds, "peak_mb": usage.ru_maxrss / 1024}
