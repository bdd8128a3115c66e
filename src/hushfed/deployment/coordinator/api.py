"""The coordinator, from an empty folder or a crash to the last client's goodbye."""

import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hushfed.coordination.javascript import GRAPHS, served_graphs
from hushfed.coordination.progress import Observer, with_tensorboard
from hushfed.coordination.setup import Setup
from hushfed.coordination.training import run_training
from hushfed.deployment.coordinator.check_in import CheckInFleet
from hushfed.deployment.coordinator.exchange import Offer
from hushfed.deployment.coordinator.fleet import RemoteFleet
from hushfed.deployment.coordinator.hub import Hub
from hushfed.deployment.coordinator.places import Places
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.coordinator.round_store import RoundStore
from hushfed.deployment.coordinator.server import ListenAddress, hosted
from hushfed.deployment.coordinator.setup import set_up_coordinator
from hushfed.deployment.coordinator.status import TOKEN_FILE, RunStatus
from hushfed.deployment.helper.link import HelperLink
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.format1 import pinned_in_format_1
from hushfed.deployment.protocol.invitation import ENDED_FILE, PAUSED_FILE
from hushfed.deployment.protocol.storage import alone_in
from hushfed.deployment.protocol.terms import Terms, encoded, files_of, listed, read_terms, terms_of
from hushfed.errors import InputError, SpecError
from hushfed.learning.torch_settings import own_torch_settings
from hushfed.report.page import write_report
from hushfed.rounds.algorithm import PARAMS
from hushfed.rounds.plan import Plan
from hushfed.runs.checkpoint import SERVER, read_checkpoint
from hushfed.runs.earlier import was_just_rewound
from hushfed.runs.folder import RunFolder, digest, write_atomically
from hushfed.runs.opening import refuse_overwrite
from hushfed.runs.summary import Summary, read_summary
from hushfed.spec.schema import Spec

_PINNED = ("code", "tensors", "files", "helper")


def serve(
    spec: Spec,
    folder: RunFolder,
    listen: ListenAddress,
    wait_for: int | None = None,
    rehearsal: bool = False,
    tell: Callable[[str], None] = lambda _: None,
    observe: Observer | None = None,
    federation: Path | None = None,
    stay: threading.Event | None = None,
    helper: Path | None = None,
) -> Summary:
    """Takes up the unfinished run that it began in `folder`, if there is one.

    With `stay`, it then hands out the model until that is set or a signal comes.
    """
    refuse_overwrite(folder, resume=True)
    if federation and federation.resolve() == folder.path.resolve():
        raise InputError("A federation outlives its runs. Give --out a folder of its own.")
    with own_torch_settings(), ExitStack() as stack:
        setup, status = set_up_coordinator(spec, folder, rehearsal), RunStatus(tell, observe)
        _require_helper(spec, helper)
        link = partial(HelperLink, helper, tell) if helper else None
        key = link().access.key if link else None
        registry = stack.enter_context(closing(Registry(folder.path, federation)))
        for home in {registry.home, registry.run_home}:
            stack.enter_context(alone_in(home, "coordinator"))
        spec, store = setup.plan.spec, None
        if reopened := bool(registry.setting("finished")) and was_just_rewound(folder):
            (registry.home / ENDED_FILE).unlink(missing_ok=True)
            registry.set("finished", "")
        _require_own_run(folder, registry, terms_of(setup, setup.plan, bool(federation), key), stay)
        if spec.checks_in:
            store = stack.enter_context(closing(RoundStore(registry.run_home / "round.sqlite")))
        hub: Hub
        fleet: RemoteFleet | CheckInFleet | None = None

        def host(plan: Plan) -> tuple[Places | None, bytes]:
            """The server outlives the fleet, so that the clients hear of the end."""
            nonlocal hub
            offer = _offer(setup, terms_of(setup, plan, bool(federation), key), registry, tell)
            hub, places, address = stack.enter_context(
                hosted(spec, listen, registry, offer, status, store)
            )
            tell(f"Listening on {address}")
            tell(f"Status at {address}/status; the password is in {registry.home / TOKEN_FILE}")
            return places, offer.terms

        @contextmanager
        def open_fleet(plan: Plan) -> Iterator[RemoteFleet | CheckInFleet]:
            nonlocal fleet
            (registry.home / PAUSED_FILE).unlink(missing_ok=True)
            (places, text), layout = host(plan), setup.learner.layout
            for note in setup.notes:
                tell(f"Note: {note}")
            if places and store:
                terms = read_terms(text)[0], digest(text)
                fleet = CheckInFleet(
                    plan, layout, hub, places, store, registry, terms, status, link
                )
            else:
                fleet = RemoteFleet(plan, layout, hub, registry, digest(text), status)
                if not reopened:  # Its clients have left, and it may have no round to go.
                    fleet.gather(spec, wait_for)
            yield fleet

        if registry.setting("finished"):
            summary = read_summary(folder.summary)
            host(setup.plan)
        else:
            watch = stack.enter_context(with_tensorboard(spec, folder, status.observe))
            _, summary = run_training(setup, folder, True, open_fleet, watch)
            if summary.stopped == "interrupted":
                write_report(folder)
                return summary
        _announce_the_end(hub, spec, folder, registry, summary)
        status.say("finished")
        if fleet:
            write_report(folder)
            fleet.dismiss()
        with _until_stopped():
            write_atomically(registry.home / (PAUSED_FILE if federation else ENDED_FILE), b"", True)
            registry.set("finished", True)
            if stay:
                tell("The run is over. Clients get its model until you stop this with Ctrl-C.")
                stay.wait()
    return summary


def _require_helper(spec: Spec, helper: Path | None) -> None:
    if spec.uses_helper and not helper:
        raise InputError(
            "This run's secure aggregation needs a helper. Give --helper, the coordinator.json "
            "that the operator of `hushfed helper` gave you."
        )
    if helper and not spec.uses_helper:
        raise InputError(
            "This run has no helper. Leave --helper out, or set "
            'secure_aggregation.protocol = "helper".'
        )


def _announce_the_end(
    hub: Hub, spec: Spec, folder: RunFolder, registry: Registry, summary: Summary
) -> None:
    results = [file for file in (folder.model, folder.statistics) if file.exists()]
    files, shared = {file.name: file.read_bytes() for file in results}, b""
    if spec.personalisation:
        params = read_checkpoint(folder.checkpoint)[1][SERVER + PARAMS]
        shared = params.astype(params.dtype.newbyteorder("<")).tobytes()
    hub.files |= {digest(content): content for content in files.values()}
    turn = wire.Turn(int(registry.setting("start") or 0), wire.LAST, 0)
    hub.ending = wire.Finished(turn, summary.ledger_head, listed(files)), shared


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Once the run is over, Ctrl-C and SIGTERM are no failure."""
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _require_own_run(folder: RunFolder, registry: Registry, now: Terms, stay: object) -> None:
    """Terms that were pinned under protocol 1 are stored again in today's form."""
    pinned = (registry.setting("terms") or "").encode()
    if (registry.setting("finished") and not stay) or (folder.ledger.exists() and not pinned):
        kind, other = ("finished", ", or give --stay") if pinned else ("simulated", "")
        raise InputError(f"{folder.path} already holds a {kind} run. Choose another --out{other}.")
    old = pinned_in_format_1(pinned)
    before = old.upgraded(replace(now, lasting=False)) if old else None
    before = before or (read_terms(pinned)[0] if pinned else None)
    joined = any(count["joined"] for count in registry.counts().values())
    # A run that has no ledger yet begins in today's format, and its clients are asked again.
    if before is None or not (folder.ledger.exists() or (joined and before.run_format > 1)):
        registry.set("terms", "")
        _enter_federation(registry, is_new=True)
        return
    _enter_federation(registry, is_new=False)
    if before.run_format == 1 and now.spec.population.dropout is None:  # It stored the default.
        population = replace(now.spec.population, dropout=0.0)
        now = replace(now, spec=replace(now.spec, population=population))
    own = tuple(file for file in before.files if file.name not in GRAPHS)
    changed = _changed(before.spec, now.spec, *Spec.__struct_fields__)
    if changed := changed or _changed(replace(before, files=own), now, *_PINNED):
        raise SpecError(
            f"The clients of {folder.path} have pinned another plan: {', '.join(changed)} changed. "
            "Give the spec and the --rehearsal that it began with, or another --out."
        )
    if old:
        registry.set("terms", encoded(before).decode())


def _enter_federation(registry: Registry, is_new: bool) -> None:
    """A run keeps its roster: another one would have units whose rounds nobody has counted."""
    run, federation = registry.folders
    if federation and not registry.setting("lasting"):
        registry.set("lasting", secrets.token_hex(16))
    own, began = registry.setting("lasting") if federation else "", registry.setting("roster")
    if not is_new and (began or "") != own:
        how = f"--federation {registry.setting('federation')}" if began else "no --federation"
        raise InputError(f"The run in {run} began with {how}. Give the same, or another --out.")
    registry.set("roster", own)
    registry.set("federation", federation.absolute() if federation else "")


def _changed(before: object, now: object, *keys: str) -> list[str]:
    return [key for key in keys if getattr(before, key) != getattr(now, key)]


def _offer(setup: Setup, terms: Terms, registry: Registry, tell: Callable[[str], None]) -> Offer:
    """The terms and the graphs keep their first bytes, since clients pin those."""
    if not (text := registry.setting("terms")):
        graphs = served_graphs(setup, tell)
        for name, content in graphs.items():
            write_atomically(registry.run_home / name, content)
        text = encoded(replace(terms, files=terms.files + listed(graphs))).decode()
        registry.set("terms", text)
    names = (file.name for file in read_terms(text.encode())[0].files if file.name in GRAPHS)
    graphs = {name: (registry.run_home / name).read_bytes() for name in names}
    unit = terms.spec.privacy.unit if terms.spec.privacy else None
    return Offer(
        terms=text.encode(),
        files=files_of(setup) | graphs,
        needs_unit=unit if unit in ("account", "person") else None,
        most_payload=16 * max(setup.learner.layout.size, setup.answer_length) + wire.MOST_EXTRA,
    )
