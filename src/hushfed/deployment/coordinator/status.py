"""The health route, and for the operator alone the metrics and the status page."""

import hmac
import math
import secrets
import time
from base64 import b64decode
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import jinja2
import prometheus_client as prometheus
from aiohttp import web

from hushfed.coordination.progress import Observer, Progress
from hushfed.deployment.coordinator.hub import Hub
from hushfed.deployment.coordinator.registry import Registry
from hushfed.privacy.statement import rounded_up
from hushfed.runs.folder import write_atomically
from hushfed.spec.schema import Spec

TOKEN_FILE = "operator-token"
STATUSES = ("invited", "joined", "connected", "withdrawn", "revoked")
PRIVATE = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'",
}
ROUND_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class RunStatus:
    """What the round's thread has to show."""

    def __init__(self, tell: Callable[[str], None], observe: Observer | None) -> None:
        self._tell, self._also, self._said, self._quiet = tell, observe, "", 0.0
        self.doing, self.metrics = "starting", prometheus.CollectorRegistry()
        self.progress: Progress | None = None

        def gauge(name: str, meaning: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"hushfed_{name}", meaning, labels, registry=self.metrics)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"hushfed_{name}", meaning, labels, registry=self.metrics)

        self.clients = gauge("clients", "Clients.", "status")
        self._refusals = counter("refusals", "Refused requests.", "status")
        self._round = gauge("round", "The last round that is over.")
        self._planned = gauge("rounds_planned", "The round at which the run ends.")
        self._epsilon = gauge("epsilon", "At least what is spent. Inf without [privacy].")
        self._aborted = counter("rounds_aborted", "Rounds that released nothing.")
        self._updates = counter("updates", "Updates that arrived in time.")
        self._bytes = counter("payload_bytes", "Models and updates.", "direction")
        self._seconds = prometheus.Histogram(
            "hushfed_round_seconds",
            "From the invitation to the last answer.",
            buckets=ROUND_BUCKETS,
            registry=self.metrics,
        )
        prometheus.ProcessCollector(registry=self.metrics)

    def say(self, doing: str) -> None:
        self.doing = doing
        if doing.startswith("waiting") and doing != self._said and time.monotonic() > self._quiet:
            self._said, self._quiet = doing, time.monotonic() + 1
            self._tell(doing.capitalize())

    def count_refusal(self, status: int) -> None:
        self._refusals.labels(status).inc()

    def observe(self, now: Progress) -> None:
        if self._also:
            self._also(now)
        self.progress = now
        self._round.set(now.round)
        self._planned.set(now.planned)
        self._epsilon.set(math.inf if now.epsilon is None else now.epsilon)
        if now.line:
            line = {k: float(v) for k, v in now.line.items() if isinstance(v, int | float)}
            self._aborted.inc(line["aborted"])
            self._updates.inc(line["completing"])
            self._bytes.labels("up").inc(line["bytes_up"])
            self._bytes.labels("down").inc(line["bytes_down"])
            self._seconds.observe(line["seconds"])


class StatusPage:
    def __init__(self, run: RunStatus, hub: Hub, registry: Registry, spec: Spec) -> None:
        self._run, self._hub, self._registry, self._spec = run, hub, registry, spec
        self._token = _operator_token(registry.home / TOKEN_FILE)
        loader = jinja2.PackageLoader("hushfed.deployment.coordinator", ".")
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        self._page = pages.get_template("status.html")

    def routes(self) -> list[web.RouteDef]:
        pages = {"/health": self._health, "/metrics": self._metrics, "/status": self._status}
        return [web.get(path, handler) for path, handler in pages.items()]

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"ok": True})

    async def _metrics(self, request: web.Request) -> web.Response:
        self._admit(request)
        totals = sum(self._by_segment().values(), Counter[str]())
        for status in STATUSES:
            self._run.clients.labels(status).set(totals[status])
        headers = PRIVATE | {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=prometheus.generate_latest(self._run.metrics), headers=headers)

    async def _status(self, request: web.Request) -> web.Response:
        self._admit(request)
        now, step = self._run.progress, self._hub.step
        text = self._page.render(
            spec=self._spec,
            doing=self._run.doing,
            progress=now,
            epsilon=None if not now or now.epsilon is None else rounded_up(now.epsilon),
            waiting=len(step.waiting) if step else 0,
            statuses=STATUSES,
            segments=sorted(self._by_segment().items()),
            events=[
                (time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(when)), client, event)
                for when, client, event in self._registry.events(20)
            ],
        )
        return web.Response(text=text, content_type="text/html", headers=PRIVATE)

    def _by_segment(self) -> dict[str, Counter[str]]:
        counts: dict[str, Counter[str]] = {}
        for member in self._registry.members():
            count = counts.setdefault(member.segment or "", Counter())
            count[member.status] += 1
            count["connected"] += member.is_active and self._hub.is_present(member.client)
        return counts

    def _admit(self, request: web.Request) -> None:
        """The token as a bearer's, or in a browser as the password of any name."""
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        token = given.encode(errors="replace")
        if scheme == "Basic":
            with suppress(ValueError):
                token = b64decode(token).partition(b":")[2]
        if not hmac.compare_digest(token, self._token):
            self._run.count_refusal(401)
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": 'Basic realm="operator"'})


def _operator_token(path: Path) -> bytes:
    if not (path.exists() and path.read_bytes().strip()):
        write_atomically(path, secrets.token_hex(32).encode(), secret=True)
    return path.read_bytes().strip()
