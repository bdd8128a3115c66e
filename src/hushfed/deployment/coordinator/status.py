"""The health route, and for the operator alone the metrics, the status page and invitations."""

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
import msgspec
import prometheus_client as prometheus
from aiohttp import web

from hushfed.coordination.progress import Observer, Progress
from hushfed.deployment.coordinator.enrolment import invitation_for
from hushfed.deployment.coordinator.hub import Hub
from hushfed.deployment.coordinator.registry import Member, Registry
from hushfed.errors import InputError
from hushfed.privacy.statement import rounded_up
from hushfed.runs.folder import write_atomically
from hushfed.spec.schema import Spec

TOKEN_FILE = "operator-token"
STATUSES = ("invited", "joined", "connected", "withdrawn", "revoked")
PRIVATE = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'",
}
ROUND_BUCKETS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
SAY_AGAIN = 1.0


class Enrolling(msgspec.Struct, forbid_unknown_fields=True):
    client: str
    unit: str | None = None
    segment: str | None = None


class RunStatus:
    """What the round's thread has to show."""

    def __init__(self, tell: Callable[[str], None], observe: Observer | None) -> None:
        self._tell, self._also, self._said, self._quiet = tell, observe, "", 0.0
        self.doing, self.metrics = "starting", prometheus.CollectorRegistry()
        self.progress: Progress | None = None
        self.places, self.skipped_sums = 0, 0
        self.answers: Callable[[], int] = lambda: 0
        self._moved, self._seen = time.monotonic(), 0

        def gauge(name: str, meaning: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"hushfed_{name}", meaning, labels, registry=self.metrics)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"hushfed_{name}", meaning, labels, registry=self.metrics)

        self.clients = gauge("clients", "Clients.", "status")
        self._refusals = counter("refusals", "Refused requests.", "status")
        self._round = gauge("round", "The last round that is over.")
        self._planned = gauge("rounds_planned", "The round at which the run ends.")
        self._epsilon = gauge("epsilon", "At least what is spent. Inf without [privacy].")
        self.stalled = gauge("stalled", "1 if nothing has moved for deployment.round_seconds.")
        gauge("round_places", "Of the open check-in round.").set_function(lambda: self.places)
        gauge("round_answers", "In the open check-in round.").set_function(lambda: self.answers())
        gauge("idle_seconds", "Since the last answer or round.").set_function(self.idle_for)
        self._skipped = counter("sums_skipped", "Sums far longer than clips and noise allow.")
        self._faults = counter("uploads_faulty", "Uploads that were skipped or cut down.")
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
        self.idle_for()
        if doing.startswith("waiting") and doing != self._said and time.monotonic() > self._quiet:
            self._said, self._quiet = doing, time.monotonic() + SAY_AGAIN
            self._tell(doing.capitalize())

    def count_refusal(self, status: int) -> None:
        self._refusals.labels(status).inc()

    def count_fault(self, fault: str) -> None:
        self._faults.inc()
        self._tell(f"A client {fault}.")

    def watch_round(self, answers: Callable[[], int], places: int) -> None:
        self.answers, self.places = answers, places

    def idle_for(self) -> float:
        if (answers := self.answers()) != self._seen or self.doing == "finished":
            self._moved, self._seen = time.monotonic(), answers
        return time.monotonic() - self._moved

    def observe(self, now: Progress) -> None:
        if self._also:
            self._also(now)
        self.progress, self._moved, self.answers = now, time.monotonic(), lambda: 0
        self._round.set(now.round)
        self._planned.set(now.planned)
        self._epsilon.set(math.inf if now.epsilon is None else now.epsilon)
        if now.line:
            line = {k: float(v) for k, v in now.line.items() if isinstance(v, int | float)}
            self._aborted.inc(line["aborted"])
            self._skipped.inc(skipped := line.get("skipped", 0))
            self.skipped_sums += int(skipped)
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
        gets = [web.get(path, handler) for path, handler in pages.items()]
        return [*gets, web.post("/invitations", self._invite)]

    async def _health(self, _: web.Request) -> web.Response:
        """Always 200, since a proxy that dropped a stalled coordinator would keep it so."""
        run = self._run
        found: dict[str, object] = {"ok": True}
        found |= {"stalled": True} if self._is_stalled() else {}
        found |= {"skipped_sums": run.skipped_sums} if run.skipped_sums else {}
        if self._spec.checks_in:  # Who takes part is no secret there.
            found |= {"answers": run.answers(), "places": run.places}
        return web.json_response(found)

    def _is_stalled(self) -> bool:
        return self._run.idle_for() > self._hub.timers.round_seconds

    async def _invite(self, request: web.Request) -> web.Response:
        self._admit(request, in_browser=False)  # Another site's page could send its password.
        try:
            new = msgspec.json.decode(await request.read(), type=Enrolling)
            made = invitation_for(self._registry, Member(new.client, new.unit, new.segment))
        except (ValueError, msgspec.DecodeError, InputError) as error:
            return web.json_response({"error": str(error)}, status=400)
        body = msgspec.json.encode(made)
        return web.Response(body=body, status=201, content_type="application/json", headers=PRIVATE)

    async def _metrics(self, request: web.Request) -> web.Response:
        self._admit(request)
        totals = sum(self._by_segment().values(), Counter[str]())
        for status in STATUSES:
            self._run.clients.labels(status).set(totals[status])
        self._run.stalled.set(self._is_stalled())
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
        counts = self._registry.counts()
        for segment, connected in self._hub.connected().items():
            counts.setdefault(segment, Counter())["connected"] = connected
        return counts

    def _admit(self, request: web.Request, in_browser: bool = True) -> None:
        """The token as a bearer's, or in a browser as the password of any name."""
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        token = given.encode(errors="replace")
        if scheme == "Basic" and in_browser:
            with suppress(ValueError):
                token = b64decode(token).partition(b":")[2]
        if not hmac.compare_digest(token, self._token):
            self._run.count_refusal(401)
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": 'Basic realm="operator"'})


def _operator_token(path: Path) -> bytes:
    if not (path.exists() and path.read_bytes().strip()):
        write_atomically(path, secrets.token_hex(32).encode(), secret=True)
    return path.read_bytes().strip()
