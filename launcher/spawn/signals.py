"""Noticing that the job has been asked to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

from launcher.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


@contextmanager
def handling_stop_signals(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    def handler(number: int, _: FrameType | None) -> None:
        handle(signal.Signals(number))

    # Python allows handlers in the main thread only. Under nohup, the end of the terminal is no request to stop.
    wanted = [
        number for number in STOP_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    ]
    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in wanted if in_main}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)


class StopRequest:
    """Remembers a signal until the ranks reach a point where they can act on it together."""

    def __init__(self, launchers: Sequence[int] = ()) -> None:
        """`launchers` are this process's parent, its parent and so on. The end of one counts as a request."""
        self._signal: signal.Signals | None = None
        self._launchers = launchers
        self._interruptible = self._taken = False

    def note(self, received: signal.Signals) -> None:
        if received == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait for a save
        self._signal = received
        if self._interruptible:
            self._raise()

    def reason(self) -> str | None:
        if self._signal:
            return self._signal.name
        child = os.getpid()
        with suppress(psutil.Error):
            for launcher in self._launchers:
                if psutil.Process(child).ppid() != launcher:
                    return "the end of its launcher"
                child = launcher
        return None

    def take(self) -> bool:
        """True once, when there is a request: for a spawner, which passes it on."""
        is_new = not self._taken and self.reason() is not None
        self._taken |= is_new
        return is_new

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For long work with nothing to save and no collective in it: a signal raises `Stopped` at once."""
        self._interruptible = True
        try:
            if self.reason():
                self._raise()
            yield
        finally:
            self._interruptible = False

    def _raise(self) -> None:
        self._interruptible = False
        raise stopped_idle(self.reason())


def stopped_idle(reason: str | None) -> Stopped:
    return Stopped(f"Stopped by {reason}, with nothing new to save. The same command goes on.")
