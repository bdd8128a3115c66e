"""`join`, as a Python call."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from hushfed.data.federation import Federation
from hushfed.deployment.client.consent import Limits
from hushfed.deployment.client.link import Link
from hushfed.deployment.client.membership import PATIENCE, File, opened, read_peers
from hushfed.deployment.client.session import Session
from hushfed.deployment.client.state import WITHDRAWN, ClientLedger, ClientState
from hushfed.deployment.client.trainer import LocalTrainer
from hushfed.deployment.helper.files import read_helper
from hushfed.deployment.protocol.invitation import ENDED_FILE
from hushfed.deployment.protocol.storage import alone_in
from hushfed.errors import DataError, InputError, RunError
from hushfed.learning.hooks import Hooks, MakeOptimizer, Update
from hushfed.learning.learner import Metric
from hushfed.learning.losses import LossFunction
from hushfed.rounds.algorithm import Algorithm


def join(
    invitation: File,
    data: File | Federation,
    *,
    state: File | None = None,
    code: Iterable[File] = (),
    peers: File | None = None,
    helper: File | None = None,
    once: bool = False,
    follow: bool = False,
    overrides: Mapping[str, Any] | None = None,
    accept_rehearsal: bool = False,
    max_epsilon: float | None = None,
    max_delta: float | None = None,
    require_secure_aggregation: bool = False,
    min_group: int | None = None,
    require_own_noise: bool = False,
    patience: float | None = None,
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

    The arguments are those of the command. `consent` is shown each run's terms, and may say no.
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
        helper_key=None if helper is None else read_helper(Path(helper)).key,
    )
    if consent is None and not limits.any_given:
        raise InputError(
            "join would accept any terms, even a run without privacy. Give a limit, such as "
            "max_epsilon=4, or consent, a function that is shown the terms and returns True."
        )
    if once and follow:
        raise InputError("--once ends after one round, and --follow never. Leave one out.")
    invite, client_state = opened(invitation, state)
    retrying = PATIENCE if patience is None else patience
    files = [Path(code)] if isinstance(code, str | os.PathLike) else list(map(Path, code))

    def is_over() -> bool:
        return client_state.has(WITHDRAWN) or invite.finds(ENDED_FILE)

    with (
        alone_in(client_state.folder, "client"),
        closing(Link(invite, client_state.credential, retrying, tell, is_over)) as link,
        closing(_ledger_of(client_state)) as ledger,
    ):
        make_trainer = partial(
            LocalTrainer,
            client=invite.client,
            data=source,
            code=files,
            reading=overrides or {},
            fetch=link.fetch,
            hooks=hooks,
        )
        session = Session(
            invitation=invite,
            state=client_state,
            ledger=ledger,
            link=link,
            limits=limits,
            peers=known,
            make_trainer=make_trainer,
            consent=consent,
            eligible=eligible,
            tell=tell,
            once_within=retrying if once else None,
            outwaits=patience is None,
        )
        outcome = session.follow() if follow else session.take_part()
        trainer = session.trainer
        return outcome | ({"quality": trainer and trainer.quality()} if metrics else {})


def _ledger_of(state: ClientState) -> ClientLedger:
    try:
        return ClientLedger(state)
    except RunError:
        if state.has(WITHDRAWN):  # The way out of a damaged state, so it must not be tried again.
            raise InputError("This client has withdrawn. Ask for a new invitation.") from None
        raise
