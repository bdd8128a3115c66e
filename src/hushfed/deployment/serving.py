"""The coordinator, from an empty folder or a crash to the last client's goodbye."""

import asyncio
import ipaddress
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from ssl import SSLContext

import msgspec
from aiohttp import web

from hushfed.coordination.conducting import conduct
from hushfed.coordination.figures import Observer, Progress
from hushfed.coordination.subject import Subject
from hushfed.coordination.watching import with_tensorboard
from hushfed.deployment import wire
from hushfed.deployment.certificates import made_certificate, read_certificates, server_context
from hushfed.deployment.exchange import Exchange, Offer
from hushfed.deployment.fleet import RemoteFleet
from hushfed.deployment.hub import Hub
from hushfed.deployment.invitation import ADDRESS_FILE, parse_address
from hushfed.deployment.listening import bind, entered_on, listening, loop_thread
from hushfed.deployment.monitoring import TOKEN_FILE, Board, Monitor
from hushfed.deployment.preparing import subject_of
from hushfed.deployment.registry import Registry
from hushfed.deployment.storing import alone_in
from hushfed.deployment.terms import Terms, terms_of
from hushfed.errors import InputError, SpecError
from hushfed.report.page import write_report
from hushfed.rounds.plan import Plan
from hushfed.rounds.torch_settings import own_torch_settings
from hushfed.runs.folder import RunFolder, digest, write_atomically
from hushfed.runs.opening import refuse_overwrite
from hushfed.runs.summary import Summary
from hushfed.spec.schema import Deployment, Spec

FORGET_EVERY = 600.0


@dataclass(frozen=True, kw_only=True)
class Door:
    host: str = "127.0.0.1"
    port: int = 0
    certificate: Path | None = None
    key: Path | None = None


def serve(
    spec: Spec,
    folder: RunFolder,
    door: Door,
    wait_for: int | None = None,
    rehearsal: bool = False,
    tell: Callable[[str], None] = lambda _: None,
    observe: Observer | None = None,
) -> Summary:
    """Takes up the unfinished run that it began in `folder`, if there is one."""
    refuse_overwrite(folder, resume=True)
    with own_torch_settings(), ExitStack() as stack:
        subject = subject_of(spec, folder, rehearsal)
        registry = stack.enter_context(closing(Registry(folder.path)))
        stack.enter_context(alone_in(registry.home, "coordinator"))
        _require_own_run(folder, registry, subject)
        coordinator = _Coordinator(subject, registry, stack, door, wait_for, tell, observe)
        watch = stack.enter_context(with_tensorboard(spec, folder, coordinator.observe))
        _, summary = conduct(
            subject,
            folder,
            True,
            coordinator.open_fleet,
            watch,
            lambda i: coordinator.fleet.pause(i),
        )
        write_report(folder)
        if summary.stopped != "interrupted":
            coordinator.board.doing = "finished"
            coordinator.fleet.dismiss(summary.ledger_head)
            registry.set("finished", True)
    return summary


def _require_own_run(folder: RunFolder, registry: Registry, subject: Subject) -> None:
    pinned = registry.setting("terms")
    if registry.setting("finished") or (folder.ledger.exists() and not pinned):
        kind = "finished" if pinned else "simulated"
        raise InputError(f"{folder.path} already holds a {kind} run. Choose another --out.")
    has_begun = folder.ledger.exists() or any(m.status != "invited" for m in registry.members())
    if pinned and has_begun:
        before, now = msgspec.json.decode(pinned, type=Terms), terms_of(subject, subject.plan)
        parts: list[tuple[str, object, object]] = [
            (key, before.spec, now.spec) for key in Spec.__struct_fields__
        ]
        parts += [(key, before, now) for key in ("code", "layout", "start")]
        if changed := [key for key, old, new in parts if getattr(old, key) != getattr(new, key)]:
            raise SpecError(
                f"The clients of {folder.path} have pinned another plan: {', '.join(changed)} "
                "changed. Give the spec and the --rehearsal that it began with, or another --out."
            )
    elif pinned:
        registry.set("terms", "")


class _Coordinator:
    def __init__(
        self,
        subject: Subject,
        registry: Registry,
        stack: ExitStack,
        door: Door,
        wait_for: int | None,
        tell: Callable[[str], None],
        observe: Observer | None,
    ) -> None:
        self._subject, self._registry, self._stack = subject, registry, stack
        self._door, self._wait_for, self._tell, self._observe = door, wait_for, tell, observe
        self._spec, self.board = subject.plan.spec, Board()

    def observe(self, now: Progress) -> None:
        self.board.observe(now)
        if self._observe:
            self._observe(now)

    @contextmanager
    def open_fleet(self, plan: Plan) -> Iterator[RemoteFleet]:
        """The server outlives the fleet, so that clients hear of the end."""
        registry, stack, timers = self._registry, self._stack, self._spec.deployment or Deployment()
        tls = self._tls()
        door = stack.enter_context(closing(self._bound()))
        terms = (
            registry.setting("terms") or msgspec.json.encode(terms_of(self._subject, plan)).decode()
        )
        registry.set("terms", terms)
        registry.set("log_days", timers.log_days)
        hub = Hub(timers, loop := stack.enter_context(loop_thread()))
        self.fleet = RemoteFleet(
            plan, self._subject.learner.layout, hub, registry, digest(terms.encode()), self._say
        )
        stack.enter_context(entered_on(loop, self._site(hub, terms.encode(), door, tls)))
        self._announce(door)
        self.fleet.gather(self._spec, self._wait_for)
        yield self.fleet

    def _tls(self) -> SSLContext:
        own, registry = self._door.certificate, self._registry
        certificate, key = (own, self._door.key or own) if own else made_certificate(registry)
        served, context = read_certificates(certificate)[0], server_context(certificate, key)
        pinned = registry.setting("certificate") or made_certificate(registry)[0].read_text()
        if served != pinned and registry.members() and not registry.setting("authority"):
            raise InputError(
                "The invitations pin another certificate, so every client would refuse this one. "
                "Serve with the one that they pin; or enrol after the first start, or with "
                "--authority."
            )
        registry.set("certificate", served)
        return context

    def _bound(self) -> socket:
        file = self._registry.home / ADDRESS_FILE
        earlier = parse_address(file.read_text().strip()).port if file.exists() else None
        return bind(self._door.host, self._door.port, earlier or 0)

    def _announce(self, door: socket) -> None:
        host, port = door.getsockname()[:2]
        ip, home = ipaddress.ip_address(host), self._registry.home
        if ip.is_unspecified:
            ip = ipaddress.ip_address("127.0.0.1" if ip.version == 4 else "::1")
        address = f"https://{ip}:{port}" if ip.version == 4 else f"https://[{ip}]:{port}"
        self._registry.set("bound", "" if ip.is_loopback else address)
        write_atomically(home / ADDRESS_FILE, address.encode() + b"\n")
        self._tell(f"Listening on {address}")
        self._tell(f"Status at {address}/status; the password is in {home / TOKEN_FILE}")
        for note in self._subject.notes:
            self._tell(f"Note: {note}")

    def _say(self, doing: str) -> None:
        if doing != self.board.doing and doing != "training":
            self._tell(doing.capitalize())
        self.board.doing = doing

    @asynccontextmanager
    async def _site(
        self, hub: Hub, terms: bytes, door: socket, tls: SSLContext
    ) -> AsyncIterator[None]:
        subject, privacy = self._subject, self._spec.privacy
        offer = Offer(
            terms=terms,
            start=subject.start.model if subject.start else b"",
            needs_unit=privacy.unit if privacy and privacy.unit in ("account", "person") else None,
            most_payload=8 * subject.learner.layout.size + wire.MOST_EXTRA,
        )
        with closing(Registry(self._registry.home.parent)) as registry:
            exchange = Exchange(hub, registry, offer, lambda s: self.board.refusals.labels(s).inc())
            app = web.Application()
            app.add_routes(Monitor(self.board, hub, registry, self._spec).routes())
            app.add_routes([web.post(wire.ROUTE, exchange.handle)])
            forgetting = asyncio.create_task(_keep_forgetting(registry))
            async with listening(app, door, tls, hub.timers.idle_seconds):
                yield
            forgetting.cancel()


async def _keep_forgetting(registry: Registry) -> None:
    while True:
        await asyncio.sleep(FORGET_EVERY)
        registry.forget_old_events()
