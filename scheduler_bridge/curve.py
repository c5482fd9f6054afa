"""CURVE keys: one pair for all gateways and one for all schedulers. Each end proves its own."""

import logging
from pathlib import Path
from typing import Literal, NamedTuple

import zmq
import zmq.auth
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from scheduler_bridge.errors import StartupError

Role = Literal["gateway", "scheduler"]
logger = logging.getLogger("forebay.bridge")


class CurveKeys(NamedTuple):
    public: bytes
    secret: bytes
    peer: bytes  # the other end's public key

    def callback(self, domain: str, key: bytes) -> bool:
        """The question that pyzmq's authenticator asks about each connecting peer."""
        if key != self.peer:
            logger.warning("refused a gateway whose key is not the gateway.key in --bridge-keys")
        return key == self.peer


def generate(folder: Path) -> None:
    if any(folder.glob("*.key*")):
        raise StartupError(f"{folder} already holds keys; name a new folder")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for role in ("gateway", "scheduler"):
            (folder / f"{role}.key_secret").touch(mode=0o600)
            zmq.auth.create_certificates(folder, role)
    except OSError as error:
        raise StartupError(f"cannot write keys to {folder}: {error.strerror}") from error


def load(folder: Path | None, role: Role) -> CurveKeys | None:
    if folder is None:
        return None
    own, other = f"{role}.key_secret", f"{'scheduler' if role == 'gateway' else 'gateway'}.key"
    try:
        public, secret = zmq.auth.load_certificate(folder / own)
        keys = CurveKeys(public, secret or b"", zmq.auth.load_certificate(folder / other)[0])
        if any(len(z85.decode(key)) != 32 for key in keys):
            raise ValueError("a key is damaged")
    except (OSError, ValueError, KeyError) as error:
        raise StartupError(
            f"--bridge-keys {folder} needs {own} and {other} as `forebay keygen` wrote them ({error})"
        ) from error
    return keys


def protect_gateway(socket: zmq.Socket[bytes], keys: CurveKeys) -> None:
    socket.curve_publickey, socket.curve_secretkey, socket.curve_serverkey = keys


def protect_scheduler(socket: zmq.Socket[bytes], keys: CurveKeys) -> ThreadAuthenticator:
    """Without the returned authenticator running, any key pair would be let in."""
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.configure_curve_callback(credentials_provider=keys)
    authenticator.start()
    socket.curve_publickey, socket.curve_secretkey, socket.curve_server = keys.public, keys.secret, True
    return authenticator
