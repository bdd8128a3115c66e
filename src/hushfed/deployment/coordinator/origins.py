"""Lets the web pages that the operator names act as clients, and no others."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from hushfed.deployment.protocol import wire

PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": "Authorization, Content-Type",
    "Access-Control-Max-Age": "600",
}


def add_exchange(app: web.Application, handle: Handler, origins: Collection[str]) -> None:
    """A browser names the page in `Origin`. Any other client sends none."""

    async def guarded(request: web.Request) -> web.StreamResponse:
        if "Origin" in request.headers and request.headers["Origin"] not in origins:
            raise web.HTTPForbidden(text="This page's origin is not in deployment.origins.")
        if request.method == "OPTIONS":
            return web.Response(status=204, headers=PREFLIGHT)
        return await handle(request)

    async def allow(request: web.Request, response: web.StreamResponse) -> None:
        if request.path == wire.ROUTE and (origin := request.headers.get("Origin", "")) in origins:
            response.headers["Access-Control-Allow-Origin"] = origin

    app.add_routes([web.post(wire.ROUTE, guarded), web.options(wire.ROUTE, guarded)])
    app.on_response_prepare.append(allow)
