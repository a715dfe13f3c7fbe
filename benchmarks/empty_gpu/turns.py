"""Lets two processes take their steps in turns, so that a machine's slow spells hit both alike."""

import contextlib
import socket


class Turns:
    """One end of a pair of sockets. Once the other end is closed, nothing waits any more."""

    def __init__(self, descriptor: int, goes_first: bool) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._has_turn = not goes_first

    def pass_and_wait(self) -> None:
        with contextlib.suppress(ConnectionError):
            if self._has_turn:
                self._socket.send(b".")
            self._socket.recv(1)
        self._has_turn = True

    def close(self) -> None:
        self._socket.close()
