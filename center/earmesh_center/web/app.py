"""The routes, and who may use them."""

import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector
from prometheus_client.exposition import generate_latest
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from earmesh_center.web.hub import MAX_VIEWERS, Hub, Viewer
from earmesh_center.web.metrics import Metrics
from earmesh_protocol.site import Site

STATIC = Path(__file__).with_name("static")


def make_app(hub: Hub, token: str | None, hosts: list[str]) -> Starlette:
    """All that tells of the site needs the token, if there is one; ``hosts`` are our names."""
    registry = CollectorRegistry()
    registry.register(Metrics(hub))
    ProcessCollector(registry=registry)

    def private(path: str, answer: Callable[[Request], Response]) -> Route:
        return Route(path, _endpoint(answer, token))

    def events(request: Request) -> Response:
        zone = request.query_params.get("zone")
        if zone is not None and zone not in [site.zone for site in hub.sites]:
            return PlainTextResponse("There is no such zone.\n", 404)
        if len(hub.viewers) >= MAX_VIEWERS:
            return PlainTextResponse(f"{MAX_VIEWERS} streams are open already.\n", 503)
        viewer = Viewer(zone, wants_heat="heat" in request.query_params)
        return EventSourceResponse(hub.events(viewer))

    def health(_: Request) -> Response:
        return PlainTextResponse(*(("ok\n", 200) if hub.is_alive else ("not running\n", 503)))

    def metrics(_: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[
            private("/", lambda _: FileResponse(STATIC / "index.html")),
            private("/site", lambda _: JSONResponse([_plan(site) for site in hub.sites])),
            private("/events", events),
            private("/metrics", metrics),
            Route("/healthz", _endpoint(health, None)),
            Mount("/static", StaticFiles(directory=STATIC)),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts)],
    )


def _endpoint(
    answer: Callable[[Request], Response], token: str | None
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        given = request.query_params.get("token", bearer)
        if token is None or secrets.compare_digest(given.encode(), token.encode()):
            return answer(request)
        advice = "This needs a token: open the address that the center printed when it started.\n"
        return PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})

    return endpoint


def _plan(site: Site) -> dict[str, Any]:
    plan = site.model_dump(include={"zone", "room", "area"})
    return plan | {"nodes": [{"name": n.name, "mics": n.mics_m.tolist()} for n in site.nodes]}
