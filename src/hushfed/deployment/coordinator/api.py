"""The coordinator, from an empty folder or a crash to the last client's goodbye."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import msgspec
from msgspec.structs import replace

from hushfed.coordination.progress import Observer, with_tensorboard
from hushfed.coordination.setup import Setup
from hushfed.coordination.training import run_training
from hushfed.deployment.coordinator.exchange import Offer
from hushfed.deployment.coordinator.fleet import RemoteFleet
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.coordinator.server import ListenAddress, hosted
from hushfed.deployment.coordinator.setup import set_up_coordinator
from hushfed.deployment.coordinator.status import TOKEN_FILE, RunStatus
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.storage import alone_in
from hushfed.deployment.protocol.terms import Terms, terms_of
from hushfed.errors import InputError, SpecError
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.report.page import write_report
from hushfed.rounds.plan import Plan
from hushfed.runs.folder import RunFolder, digest
from hushfed.runs.opening import refuse_overwrite
from hushfed.runs.summary import Summary
from hushfed.spec.schema import Spec


def serve(
    spec: Spec,
    folder: RunFolder,
    listen: ListenAddress,
    wait_for: int | None = None,
    rehearsal: bool = False,
    tell: Callable[[str], None] = lambda _: None,
    observe: Observer | None = None,
) -> Summary:
    """Takes up the unfinished run that it began in `folder`, if there is one."""
    refuse_overwrite(folder, resume=True)
    with own_torch_settings(), ExitStack() as stack:
        setup, status = set_up_coordinator(spec, folder, rehearsal), RunStatus(tell, observe)
        registry = stack.enter_context(closing(Registry(folder.path)))
        stack.enter_context(alone_in(registry.home, "coordinator"))
        _require_own_run(folder, registry, setup)
        fleet: RemoteFleet

        @contextmanager
        def open_fleet(plan: Plan) -> Iterator[RemoteFleet]:
            nonlocal fleet
            offer, spec = _offer(setup, plan, registry), setup.plan.spec
            # The server outlives the fleet, so that the clients hear of the end.
            hub, address = stack.enter_context(hosted(spec, listen, registry, offer, status))
            tell(f"Listening on {address}")
            tell(f"Status at {address}/status; the password is in {registry.home / TOKEN_FILE}")
            for note in setup.notes:
                tell(f"Note: {note}")
            layout, terms = setup.learner.layout, digest(offer.terms)
            fleet = RemoteFleet(plan, layout, hub, registry, terms, status.say)
            fleet.gather(spec, wait_for)
            yield fleet

        watch = stack.enter_context(with_tensorboard(spec, folder, status.observe))
        _, summary = run_training(setup, folder, True, open_fleet, watch)
        write_report(folder)
        if summary.stopped != "interrupted":
            fleet.dismiss(summary.ledger_head)
            registry.set("finished", True)
    return summary


def _require_own_run(folder: RunFolder, registry: Registry, setup: Setup) -> None:
    pinned = registry.setting("terms")
    if registry.setting("finished") or (folder.ledger.exists() and not pinned):
        kind = "finished" if pinned else "simulated"
        raise InputError(f"{folder.path} already holds a {kind} run. Choose another --out.")
    before = msgspec.json.decode(pinned, type=Terms) if pinned else None
    joined = any(member.status == "joined" for member in registry.members())
    # A run that has no ledger yet begins in today's format, and its clients are asked again.
    if before is None or not (folder.ledger.exists() or (joined and before.run_format > 1)):
        registry.set("terms", "")
        return
    now = terms_of(setup, setup.plan)
    if before.run_format == 1 and now.spec.population.dropout is None:  # It stored the default.
        population = replace(now.spec.population, dropout=0.0)
        now = replace(now, spec=replace(now.spec, population=population))
    changed = _changed(before.spec, now.spec, *Spec.__struct_fields__)
    if changed := changed or _changed(before, now, "code", "layout", "start"):
        raise SpecError(
            f"The clients of {folder.path} have pinned another plan: {', '.join(changed)} changed. "
            "Give the spec and the --rehearsal that it began with, or another --out."
        )


def _changed(before: object, now: object, *keys: str) -> list[str]:
    return [key for key in keys if getattr(before, key) != getattr(now, key)]


def _offer(setup: Setup, plan: Plan, registry: Registry) -> Offer:
    """The terms keep their first bytes, since clients pin those."""
    terms = registry.setting("terms") or msgspec.json.encode(terms_of(setup, plan)).decode()
    registry.set("terms", terms)
    unit = plan.spec.privacy.unit if plan.spec.privacy else None
    return Offer(
        terms=terms.encode(),
        start=setup.start.model if setup.start else b"",
        needs_unit=unit if unit in ("account", "person") else None,
        most_payload=16 * max(setup.learner.layout.size, setup.answer_length) + wire.MOST_EXTRA,
    )
