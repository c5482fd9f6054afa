"""Messages for the operator, and one JSON line for each request. Both go to standard error."""

import logging

import msgspec

from gateway.observe.record import Record
from scheduler_bridge.output import STDERR, LogHandler, queued


def configure_logging() -> None:
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING, handlers=[LogHandler()]
    )
    for name in ("forebay", "gateway", "scheduler_bridge"):
        logging.getLogger(name).setLevel(logging.INFO)


class RequestLog:
    """Takes lines inside its `with` block. A stalled reader of the log stalls no request."""

    def __enter__(self) -> None:
        self._output = queued(STDERR)

    def __exit__(self, *_: object) -> None:
        self._output.finish()

    def add(self, record: Record) -> None:
        self._output.add(msgspec.json.encode(record) + b"\n")
