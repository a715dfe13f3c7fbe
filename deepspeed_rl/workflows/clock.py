"""Measures the time that counts against an episode's timeout."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """A stopwatch that is paused while its episode waits for the model or a free environment."""

    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._seconds_before_resume = 0.0
        self._resumed_at = time.monotonic()
        self._num_pauses = 0

    @property
    def seconds(self) -> float:
        if self._num_pauses:
            return self._seconds_before_resume
        return self._seconds_before_resume + (time.monotonic() - self._resumed_at)

    @property
    def seconds_left(self) -> float | None:
        """The time until the episode's timeout, or None if it has none."""
        return None if self._timeout is None else max(0.0, self._timeout - self.seconds)

    def discount(self, seconds: float) -> None:
        """Takes off seconds that have just passed. A paused clock has not counted them."""
        with self._lock:
            if not self._num_pauses:
                self._seconds_before_resume -= seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses the clock. Pauses may overlap, and it runs again when the last has ended."""
        with self._lock:
            self._seconds_before_resume = self.seconds
            self._num_pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._resumed_at = time.monotonic()
                self._num_pauses -= 1
