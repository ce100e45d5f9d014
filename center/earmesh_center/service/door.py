"""A listening socket that watches its connections, and cuts those that abuse it."""

import socket
import struct
import sys
from collections import Counter
from contextlib import suppress
from typing import Self

import zmq
from zmq.utils.monitor import recv_monitor_message

from earmesh_protocol.links import Socket, bind, watch

_FAILURES = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_EVENTS = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | _FAILURES
_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's struct tcp_info


class Door:
    """Binds a socket and takes it over.

    ZeroMQ limits each frame and the number of whole messages, but buffers a message of endless
    frames. So on Linux, a connection that has brought ``max_unread_bytes`` since it last gave a
    whole message, or between two calls of `check`, is cut.
    """

    def __init__(
        self, bound: Socket, address: str, port: int, *, max_unread_bytes: int, drops: Counter[str]
    ) -> None:
        self.socket = bound
        self._max_unread_bytes, self._drops = max_unread_bytes, drops
        self._read_bytes: dict[int, int] = {}  # by file descriptor
        self._heard: set[int] = set()
        self._monitor = watch(bound, _EVENTS)
        self.address = bind(bound, address, port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.disable_monitor()
        self._monitor.close()
        self.socket.close()

    def heard(self, frame: zmq.Frame) -> None:
        """Note that the connection which brought this frame gives whole messages."""
        self._heard.add(int(frame.get(zmq.SRCFD)))

    def check(self) -> None:
        """Call it several times a second."""
        self._follow()
        if sys.platform == "linux":
            for descriptor, read_bytes in list(self._read_bytes.items()):
                with suppress(OSError), _borrow(descriptor) as peer:  # it may just have closed
                    info = peer.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                    (n_bytes,) = _BYTES_RECEIVED.unpack(info)
                    if n_bytes - read_bytes > self._max_unread_bytes:
                        self._drops["oversized"] += 1
                        del self._read_bytes[descriptor]
                        peer.shutdown(socket.SHUT_RDWR)
                    elif descriptor in self._heard:
                        self._read_bytes[descriptor] = n_bytes
        self._heard.clear()

    def cut_all(self) -> None:
        """Make every peer connect again, and so show its key again."""
        self._follow()
        for descriptor in self._read_bytes:
            with suppress(OSError), _borrow(descriptor) as peer:
                peer.shutdown(socket.SHUT_RDWR)

    def _on_disconnect(self) -> None:
        """A subscriber may leave whenever it likes."""

    def _follow(self) -> None:
        while self._monitor.poll(0):
            report = recv_monitor_message(self._monitor)
            if report["event"] == zmq.EVENT_ACCEPTED:
                self._read_bytes[report["value"]] = 0
            elif report["event"] == zmq.EVENT_DISCONNECTED:
                self._read_bytes.pop(report["value"], None)
                self._on_disconnect()
            else:
                self._drops["failed handshake"] += 1


def _borrow(descriptor: int) -> socket.socket:
    return socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM)
