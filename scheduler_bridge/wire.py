"""A ZeroMQ socket on an asyncio loop: reading by callback, and sends that never block."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import zmq

# Plain ints: pyzmq's flag enums cost microseconds to combine.
_POLLIN = int(zmq.POLLIN)
_LAST, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
MAX_MESSAGES_PER_TURN = 64
MAX_UNSENT_MESSAGES = 65_536
MAX_FRAME_BYTES = 256 * 2**20
MAX_COPIED_BYTES = 2**20  # lending a buffer wakes a thread of pyzmq's, which costs more than this copy


def new_socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.sndhwm = MAX_UNSENT_MESSAGES
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.copy_threshold = MAX_COPIED_BYTES
    return socket


class Wire:
    """Sends a socket's messages, and calls `on_message` with the frames of each one that arrives."""

    def __init__(self, socket: zmq.Socket[bytes], on_message: Callable[[list[zmq.Frame]], None]) -> None:
        self._socket = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._drain_is_due = False
        self._fd = socket.fileno()
        self._loop.add_reader(self._fd, self.drain)
        self._drain_soon()

    def send(self, *frames: Any) -> bool:
        """False if the peer is gone or has stopped reading. A large frame is not copied: never change it."""
        try:
            self._send(frames)
        except zmq.ZMQError:
            return False
        finally:
            # The descriptor signals only edges, and a send can swallow the edge of an arriving message.
            self._drain_soon()
        return True

    def drain(self) -> bool:
        """Handle what has arrived, up to one turn's share of the loop. True if more may be waiting."""
        self._drain_is_due = False
        socket = self._socket
        try:
            for _ in range(MAX_MESSAGES_PER_TURN):
                if socket.closed or not int(socket.get(zmq.EVENTS)) & _POLLIN:
                    return False
                frames = [socket.recv(copy=False)]
                while frames[-1].more:
                    frames.append(socket.recv(copy=False))
                self._on_message(frames)
        except Exception:
            self._drain_soon()
            raise
        self._drain_soon()
        return True

    def close(self, linger_ms: int = 0) -> None:
        self._loop.remove_reader(self._fd)
        self._socket.close(linger_ms)

    def _send(self, frames: Sequence[Any]) -> None:
        for frame in frames[:-1]:
            self._socket.send(frame, _MORE)
        self._socket.send(frames[-1], _LAST, copy=False)

    def _drain_soon(self) -> None:
        if not self._drain_is_due:
            self._drain_is_due = True
            self._loop.call_soon(self.drain)
