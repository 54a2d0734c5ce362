"""Work that repeats in a thread for as long as a block runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def heartbeat(beat: Callable[[], None], pause: Callable[[], float]) -> Iterator[None]:
    """Call `beat` repeatedly in a thread while the block runs, waiting `pause()` seconds before each call.

    Leaving the block waits for any call that is under way.
    """
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(pause()):
            beat()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
