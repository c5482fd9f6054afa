"""Bridge addresses, and who may reach them."""

import ipaddress
import os
import re
from pathlib import Path

import zmq

from scheduler_bridge.errors import StartupError

_TCP = re.compile(
    r"tcp://(?:\[(?P<ipv6>[\da-fA-F:.]+)\]|(?P<host>[^\W_][\w.-]*)):(?P<port>\d{1,5})", re.ASCII
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def ipc_path(address: str) -> Path | None:
    return Path(address.removeprefix("ipc://")) if re.fullmatch("ipc://.+", address) else None


def check_address(flag: str, address: str, keys: Path | None) -> None:
    if (path := ipc_path(address)) is not None:
        if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
            raise StartupError(f"{flag} {address}: an ipc path may have at most {zmq.IPC_PATH_MAX_LEN} bytes")
        return
    tcp = _TCP.fullmatch(address)
    if not tcp or not 0 < int(tcp["port"]) < 2**16:
        raise StartupError(f"{flag} {address}: write ipc:///path/to/socket or tcp://host:port")
    if keys is None and not is_loopback(tcp["ipv6"] or tcp["host"]):
        raise StartupError(
            f"{flag} {address} reaches beyond loopback: make keys with `forebay keygen FOLDER`, "
            "and give --bridge-keys FOLDER to both ends"
        )
