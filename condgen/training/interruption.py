"""Turns Ctrl-C and SIGTERM into a request to stop after the present step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. A second one has its usual effect at once."""
    stop = threading.Event()
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def request_stop(*_: object) -> None:
        stop.set()
        restore()

    previous = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield stop
    finally:
        restore()
