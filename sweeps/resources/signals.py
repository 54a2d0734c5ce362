"""Handling signals for a while, in a process that may be the user's own."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# What schedulers send before they take the machine away, as with Slurm's --signal.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def handling(numbers: Iterable[signal.Signals], handle: Callable[[], object]) -> Iterator[None]:
    """Python lets only its main thread do so."""
    handled = numbers if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: handle()) for number in handled}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
