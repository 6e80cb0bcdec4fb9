"""What both ends agree on: keys, socket options and versions."""

import hashlib
import secrets
import sys
from importlib.metadata import version

import torch
import zmq
from zmq.utils import z85

from .channel import MAX_FRAME

SILENCE = 7
"""Seconds without an answer to a heartbeat before the other end counts as gone. One goes out each second."""


def new_key() -> str:
    return secrets.token_hex(20)


def keypair(key: str, role: str) -> tuple[bytes, bytes]:
    """The CURVE (public, secret) keys of the "worker" or the "client". Both come from the one key that users share."""
    if not isinstance(key, str):
        raise TypeError(f"key must be the text that `splitlab worker` printed, not a {type(key).__name__}.")
    if len(key.strip()) < 16:
        raise ValueError(
            "this key is too short: a worker's key has at least 16 characters. Use the one that it printed."
        )
    secret = z85.encode(hashlib.sha256(f"splitlab {role} {key.strip()}".encode()).digest())
    return zmq.curve_public(secret), secret


def open_socket(context: zmq.Context, kind: int, heartbeats: bool = True) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    socket.maxmsgsize = MAX_FRAME
    if heartbeats:
        # ZeroMQ's own thread answers these, so a long computation raises no false alarm.
        socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, SILENCE * 1000
    return socket


def versions() -> dict[str, str]:
    """What must match: pickled functions hold one Python's bytecode, and pickled modules one torch's fields."""
    return {
        "splitlab": version("splitlab"),
        "Python": "{}.{}".format(*sys.version_info),
        "torch": ".".join(torch.__version__.split(".")[:2]),
    }
