"""Serves the live page from a thread beside the center's loop."""

import base64
import ipaddress
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Self
from urllib.parse import urlencode

import numpy as np
import uvicorn

from earmesh_center.web.app import make_app
from earmesh_center.web.hub import MAX_VIEWERS, Hub
from earmesh_protocol.arrays import Floats
from earmesh_protocol.errors import InputError
from earmesh_protocol.messages import Location
from earmesh_protocol.site import Site
from earmesh_protocol.status import Status

MIN_TOKEN_LENGTH = 12
HEAT_PIXELS = 160
_HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'; base-uri 'none'"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
]


class Page:
    """A context manager. Off loopback it always has a token, and makes one if none is given."""

    def __init__(
        self,
        sites: Sequence[Site],
        host: str = "127.0.0.1",
        port: int = 8080,
        token: str | None = None,
    ) -> None:
        if token and len(token) < MIN_TOKEN_LENGTH:
            raise InputError(f"the page's token needs {MIN_TOKEN_LENGTH} characters or more")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, port), family=family)
        bound, port, *_ = self._socket.getsockname()
        address = ipaddress.ip_address(bound)
        token = token or (None if address.is_loopback else secrets.token_urlsafe(18))
        name = f"[{host}]" if ":" in host else host
        name = socket.gethostname() if address.is_unspecified else name
        self.url = f"http://{name}:{port}/" + (f"?{urlencode({'token': token})}" if token else "")
        # With no token, only the Host header tells our page from a site that has pointed its own
        # name at 127.0.0.1 (DNS rebinding).
        hosts = ["*"] if token else [name, "localhost", "127.0.0.1", "[::1]"]
        self._hub = Hub(sites)
        config = uvicorn.Config(
            make_app(self._hub, token, hosts),
            log_config=None,
            log_level="critical",  # what a client does wrong must not fill the center's log
            access_log=False,
            headers=_HEADERS,
            lifespan="off",
            ws="none",
            limit_concurrency=8 * MAX_VIEWERS,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._hub.close()
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()

    def show_location(
        self, location: Location, heat_map: Callable[[], Floats | None] | None = None
    ) -> None:
        """``heat_map`` gives ``(n_x, n_y)`` over the area, and is called only if somebody looks."""
        hub = self._hub
        hub.latest[location.zone] = location
        hub.n_locations[location.zone] += 1
        if viewers := hub.viewers_of(location.zone):
            hub.send(viewers, "location", location.to_json())
        viewers = [viewer for viewer in viewers if viewer.wants_heat]
        if viewers and location.sources and heat_map and (heat := heat_map()) is not None:
            hub.send(viewers, "heat", json.dumps({"zone": location.zone, **_picture(heat)}))

    def show_status(self, status: Status) -> None:
        """Every zone's nodes, about once a second. This is also the sign of life for /healthz."""
        self._hub.status, self._hub.status_s = status, time.monotonic()
        if viewers := list(self._hub.viewers):
            self._hub.send(viewers, "status", status.model_dump_json())

    def show_truth(self, points_m: Iterable[Iterable[float]], zone: str | None = None) -> None:
        """Where a simulator's sources really are. Any thread may call this."""
        points = [list(map(float, point)) for point in points_m]
        data = json.dumps({"zone": zone, "points": points})
        self._hub.send(self._hub.viewers_of(zone), "truth", data)


def _picture(heat: Floats) -> dict[str, int | str]:
    """One byte a pixel, north row first: 0 at the map's median and 255 at its peak."""
    heat = np.where(np.isfinite(heat), heat, 0)
    for axis, length in enumerate(heat.shape):
        edges = np.linspace(0, length, min(length, HEAT_PIXELS), endpoint=False).astype(int)
        heat = np.maximum.reduceat(heat, edges, axis)
    heat = (heat - np.median(heat)).clip(0)
    pixels = (heat * (255 / (heat.max() or 1))).round().astype(np.uint8).T[::-1]
    data = base64.b64encode(pixels.tobytes()).decode()
    return {"width": pixels.shape[1], "height": pixels.shape[0], "pixels": data}
