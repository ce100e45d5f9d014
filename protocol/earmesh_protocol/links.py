"""Addresses, topics and the socket options that every link shares."""

import ipaddress
from typing import Literal
from urllib.parse import quote, urlsplit
from uuid import uuid4

import zmq

from earmesh_protocol.constants import WIRE_VERSION
from earmesh_protocol.errors import InputError
from earmesh_protocol.keys import Credential

NODES_PORT = 7460
PUBLISH_PORT = 7461
PAGE_PORT = 7462
LOCAL_NODES = f"tcp://127.0.0.1:{NODES_PORT}"
LOCAL_PUBLISH = f"tcp://127.0.0.1:{PUBLISH_PORT}"

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]


def split_address(address: str, default_port: int) -> tuple[str, int]:
    """The host and port of ``[tcp://]HOST[:PORT]``; port 0 binds to any free one.

    >>> split_address("tcp://hub.local:7000", 7460), split_address("*", 7460)
    (('hub.local', 7000), ('0.0.0.0', 7460))
    """
    try:
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        host, port = parts.hostname, default_port if parts.port is None else parts.port
        if parts.scheme != "tcp" or not host or parts.path.strip("/") or host.isdigit():
            raise ValueError(address)
    except ValueError:
        raise InputError(f"{address!r} is not an address such as HOST:{default_port}") from None
    return {"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(host, host), port


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a host. A name counts as reachable."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def topic(kind: Literal["location", "status"], zone: str | None = None) -> bytes:
    """The topic of one zone, or without one the prefix of them all.

    >>> topic("location", "hall/1")
    b'v1/location/hall%2F1/'
    """
    place = "" if zone is None else f"{quote(zone, safe='')}/"
    return f"v{WIRE_VERSION}/{kind}/{place}".encode()


def open_socket(context: Context, kind: int, *, queue: int, max_bytes: int) -> Socket:
    """A socket that holds ``queue`` messages a peer, each way, and never delays closing."""
    socket = context.socket(kind)
    socket.linger = 0
    socket.sndhwm = socket.rcvhwm = queue
    socket.maxmsgsize = max_bytes
    socket.backlog = 1024
    socket.connect_timeout = 1000  # ms; TCP alone would wait ever longer during an outage
    socket.handshake_ivl = 5000
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 5
    socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, 5
    return socket


def open_subscriber(context: Context, kind: int = zmq.SUB) -> Socket:
    """A socket for what a center publishes; the status of a building takes megabytes."""
    return open_socket(context, kind, queue=1000, max_bytes=1 << 24)


def watch(socket: Socket, events: int) -> Socket:
    """A socket that reports another's events. Call `disable_monitor` before closing it."""
    address = f"inproc://{uuid4()}"
    socket.monitor(address, events)
    monitor = socket.context.socket(zmq.PAIR)
    monitor.rcvhwm = 0  # a full queue would block ZeroMQ's own thread
    monitor.connect(address)
    return monitor


def bind(socket: Socket, address: str, default_port: int) -> str:
    """Listen; return the address with its real port."""
    try:
        socket.bind(_endpoint(socket, address, default_port))
    except zmq.ZMQError as error:
        raise InputError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def connect(socket: Socket, address: str, default_port: int, credential: Credential | None) -> None:
    """Start connecting; with a credential, encrypted and only to that credential's center."""
    if credential:
        socket.curve_publickey = credential.public.encode()
        socket.curve_secretkey = credential.secret.encode()
        socket.curve_serverkey = credential.center.encode()
    try:
        socket.connect(_endpoint(socket, address, default_port))
    except zmq.ZMQError as error:
        raise InputError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}") from None


def _endpoint(socket: Socket, address: str, default_port: int) -> str:
    host, port = split_address(address, default_port)
    socket.ipv6 = ":" in host
    return f"tcp://[{host}]:{port}" if socket.ipv6 else f"tcp://{host}:{port}"
