"""`join`, as a Python call."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hushfed.data.federation import Federation
from hushfed.deployment.client.consent import Agreement, Limits, read_terms
from hushfed.deployment.client.link import Link
from hushfed.deployment.client.membership import PATIENCE, File, opened, read_peers
from hushfed.deployment.client.participant import Participant
from hushfed.deployment.client.state import FINISHED, WITHDRAWN, ClientLedger, ClientState
from hushfed.deployment.client.trainer import LocalTrainer
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import Invitation
from hushfed.deployment.protocol.storage import alone_in
from hushfed.deployment.protocol.wire import CheatError
from hushfed.errors import DataError, InputError, RunError
from hushfed.learning.hooks import Hooks, MakeOptimizer, Update
from hushfed.learning.learner import Metric
from hushfed.learning.losses import LossFunction
from hushfed.rounds.algorithm import Algorithm
from hushfed.runs.folder import FORMAT


def join(
    invitation: File,
    data: File | Federation,
    *,
    state: File | None = None,
    code: Iterable[File] = (),
    peers: File | None = None,
    overrides: Mapping[str, Any] | None = None,
    accept_rehearsal: bool = False,
    max_epsilon: float | None = None,
    max_delta: float | None = None,
    require_secure_aggregation: bool = False,
    min_group: int | None = None,
    require_own_noise: bool = False,
    patience: float = PATIENCE,
    consent: Callable[[str], bool] | None = None,
    eligible: Callable[[], bool] = lambda: True,
    tell: Callable[[str], None] = lambda _: None,
    loss: LossFunction | None = None,
    metrics: Mapping[str, Metric] | None = None,
    client_optimizer: MakeOptimizer | None = None,
    client_update: Update | None = None,
    algorithm: Algorithm | Callable[..., Algorithm] | None = None,
) -> dict[str, Any]:
    """Take part in a real run until it ends. The result is what `join --json` prints.

    The arguments are those of the command. `consent` is shown the terms once, and may decline them.
    Without it, the terms are accepted if they meet the limits, of which at least one must be given.
    `eligible` is asked every few seconds, and may say no: on battery, or on a metered link.
    `tell` gets the lines that the command prints on its way.
    A hook stands in for the run's file. `metrics` are measured on this client's own test rows.
    """
    hooks = Hooks(
        loss=loss,
        metrics=metrics,
        client_optimizer=client_optimizer,
        client_update=client_update,
        algorithm=algorithm,
    )
    source = data if isinstance(data, Federation) else Path(data)
    if isinstance(source, Path) and not source.exists():
        raise DataError(f"{source} does not exist. Give the file with this client's rows.")
    known = frozenset() if peers is None else read_peers(Path(peers))
    limits = Limits(
        accept_rehearsal=accept_rehearsal,
        max_epsilon=max_epsilon,
        max_delta=max_delta,
        require_secure_aggregation=require_secure_aggregation,
        min_group=min_group,
        require_own_noise=require_own_noise,
        has_peers=bool(known),
    )
    if consent is None and not limits.any_given:
        raise InputError(
            "join would accept any terms, even a run without privacy. Give a limit, such as "
            "max_epsilon=4, or consent, a function that is shown the terms and returns True."
        )
    invite, client_state = opened(invitation, state)
    for event in filter(client_state.has, (WITHDRAWN, FINISHED)):
        raise InputError(f"This invitation is used: its client has {event}. Ask for a new one.")
    withdrawn = partial(client_state.has, WITHDRAWN)
    with (
        alone_in(client_state.folder, "client"),
        closing(Link(invite, client_state.credential, patience, tell, withdrawn)) as link,
        closing(ClientLedger(client_state)) as ledger,
    ):
        own = client_state.identity.public_key().public_bytes_raw()
        text = bytes(
            link.send(wire.Join(invite.client, invite.secret, own), most=wire.MOST_EXTRA)[1]
        )
        agreement = _agreed(text, client_state, ledger, limits, consent)
        if known and len(known := known | {own}) > agreement.plan.population:
            raise InputError(
                f"{peers} and this client are {len(known):,} identities, and the run is "
                f"planned for {agreement.plan.population:,}. Keep only this run's clients in it."
            )
        files = [Path(code)] if isinstance(code, str | os.PathLike) else map(Path, code)
        trainer = LocalTrainer(
            agreement, invite.client, source, files, overrides or {}, partial(_fetched, link), hooks
        )
        for note in trainer.notes:
            tell(f"Note: {note}")
        if not trainer.has_enough_rows:
            tell("Note: This client is below training.min_examples, and never trains.")
        tell(f"Joined as {invite.client}.")
        participant = Participant(
            agreement, trainer, client_state, ledger, known, limits.least_group, eligible, tell
        )
        _take_part(participant, link, client_state, ledger, agreement)
        measured = {"quality": trainer.quality()} if metrics else {}
        return _outcome(invite, agreement, client_state, ledger) | measured


def _agreed(
    text: bytes,
    client_state: ClientState,
    ledger: ClientLedger,
    limits: Limits,
    consent: Callable[[str], bool] | None,
) -> Agreement:
    pinned = client_state.pinned
    if pinned and pinned != text and not ledger.entries and read_terms(pinned).run_format == 1:
        pinned = None  # The run began only after an upgrade, and this client has sent nothing.
    if pinned not in (None, text):
        raise CheatError("offers another plan than the one that this client pinned")
    agreement = Agreement.of(text, pinned is not None)
    if unmet := list(agreement.unmet(limits)):
        raise InputError("\n".join(unmet))
    if pinned is None:
        if consent and not consent("\n".join(agreement.lines(limits))):
            raise InputError("The terms were not accepted. Nothing was read or sent.")
        client_state.pin(text)
    return agreement


def _fetched(link: Link, most: int) -> bytes:
    return bytes(link.send(wire.Fetch(), most=most)[1])


def _take_part(
    participant: Participant,
    link: Link,
    client_state: ClientState,
    ledger: ClientLedger,
    agreement: Agreement,
) -> None:
    try:
        with link.staying_alive():
            finished = participant.run(link)
    except RunError:
        if not client_state.has(WITHDRAWN):
            raise
        return
    if finished:
        ledger.conclude(agreement.terms.spec.name, finished.head)
        client_state.mark(FINISHED)
        with suppress(RunError):
            link.send(wire.Accept(finished.turn), patience=0)


def _outcome(
    invite: Invitation, agreement: Agreement, client_state: ClientState, ledger: ClientLedger
) -> dict[str, Any]:
    claim, entries = agreement.plan.claim, ledger.entries
    rounds = {entry.charge if claim else entry.round for entry in entries if entry.stage is None}
    return {
        "format": FORMAT,
        "name": agreement.terms.spec.name,
        "client": invite.client,
        "stopped": WITHDRAWN if client_state.has(WITHDRAWN) else FINISHED,
        "rounds": len(rounds),
        "privacy": msgspec.to_builtins(agreement.statement),
        "epsilon_spent": agreement.spent(entries),
        "receipt": str(client_state.receipt) if client_state.receipt.exists() else None,
        "model": str(client_state.model) if client_state.model.exists() else None,
    }
