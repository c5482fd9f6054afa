"""Bridge addresses, and who may reach them."""

import ipaddress
import os
from pathlib import Path
from urllib.parse import urlsplit

import zmq

from scheduler_bridge.errors import StartupError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def ipc_path(address: str) -> Path | None:
    return Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None


def check_address(flag: str, address: str, keys: Path | None) -> None:
    if (path := ipc_path(address)) is not None:
        if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
            raise StartupError(f"{flag} {address}: an ipc path may have at most {zmq.IPC_PATH_MAX_LEN} bytes")
        return
    try:
        url = urlsplit(address)
        host = url.hostname if url.scheme == "tcp" and url.port else None
    except ValueError:
        host = None
    if not host:
        raise StartupError(f"{flag} {address}: write ipc:///path/to/socket or tcp://host:port")
    if keys is None and not is_loopback(host):
        raise StartupError(
            f"{flag} {address} reaches beyond loopback: make keys with `forebay keygen FOLDER`, "
            "and give --bridge-keys FOLDER to both ends"
        )
