"""A gateway's socket to one scheduler. It keeps dialling, and says how each attempt went."""

import uuid
from collections.abc import Callable
from typing import Literal

import zmq
from zmq.utils.monitor import parse_monitor_message

from scheduler_bridge import curve
from scheduler_bridge.wire import Wire, new_socket

Event = Literal["connected", "refused", "closed"]
# One dropped handshake proves nothing: a wrong key causes it, and so does a scheduler that is dying.
DROPS_THAT_MEAN_REFUSAL = 3
_EVENTS: dict[int, Event] = {
    zmq.EVENT_HANDSHAKE_SUCCEEDED: "connected",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "refused",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "refused",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "refused",
    zmq.EVENT_DISCONNECTED: "closed",
}


class Connection(Wire):
    """A wire that also reports when it connects, is refused or is closed."""

    def __init__(
        self,
        address: str,
        keys: curve.CurveKeys | None,
        on_message: Callable[[list[zmq.Frame]], None],
        on_event: Callable[[Event], None],
    ) -> None:
        socket = new_socket(zmq.DEALER)
        socket.immediate = True  # or what we send while it is down would reach its successor
        socket.ipv6 = "[" in address
        if keys:
            curve.protect_gateway(socket, keys)
        try:
            monitor = socket.get_monitor_socket(sum(_EVENTS), f"inproc://{uuid.uuid4().hex}")
        except zmq.ZMQError:
            socket.close()
            raise
        self._monitor = Wire(monitor, self._on_socket_event)
        self._on_event = on_event
        self._drops = 0
        super().__init__(socket, on_message)
        try:
            socket.connect(address)
        except zmq.ZMQError:
            self.close()
            raise

    def close(self, linger_ms: int = 0) -> None:
        self._socket.disable_monitor()
        self._monitor.close()
        super().close(linger_ms)

    def _on_socket_event(self, frames: list[zmq.Frame]) -> None:
        event = parse_monitor_message([frame.bytes for frame in frames])["event"]
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            self._drops += 1
            if self._drops < DROPS_THAT_MEAN_REFUSAL:
                return
        self._on_event(_EVENTS[event])
