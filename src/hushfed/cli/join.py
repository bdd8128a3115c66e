import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from hushfed.cli.options import AsJson
from hushfed.cli.output import prints_to_stderr, show
from hushfed.cli.serve import tell
from hushfed.errors import InputError


def _flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def join(
    invitation: Annotated[Path, typer.Argument(metavar="INVITE", help="From `hushfed enrol`.")],
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="This client's rows.")] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For its secrets and ledger; by default INVITE.state."),
    ] = None,
    code: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Your own copy of a custom model or loss. Repeatable."),
    ] = None,
    peers: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The identities for the signed mode.")
    ] = None,
    helper: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="helper.json, from the helper's own operator."),
    ] = None,
    once: Annotated[
        bool, _flag("--once", "Take part in at most one round, and say when to come back.")
    ] = False,
    follow: Annotated[bool, _flag("--follow", "Stay for a federation's later runs.")] = False,
    yes: Annotated[bool, _flag("--yes", "Accept the terms, within the limits below.")] = False,
    accept_rehearsal: Annotated[
        bool, _flag("--accept-rehearsal", "Join even a rehearsal, which is not private.")
    ] = False,
    max_epsilon: Annotated[
        float | None,
        typer.Option(
            metavar="E", min=0, help="Refuse a run with no ε, or a higher ε over all runs."
        ),
    ] = None,
    max_delta: Annotated[
        float | None,
        typer.Option(
            metavar="D",
            min=0,
            help="Refuse a run with no δ, or a higher one. With --max-epsilon it is 1e-5.",
        ),
    ] = None,
    require_secure_aggregation: Annotated[
        bool, _flag("--require-secure-aggregation", "Refuse to send an unmasked update.")
    ] = False,
    min_group: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=2,
            help="Enter only secure sums of N clients or more. "
            "With --require-secure-aggregation it is 3.",
        ),
    ] = None,
    require_own_noise: Annotated[
        bool, _flag("--require-own-noise", "Refuse to trust the coordinator with the noise.")
    ] = False,
    patience: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            min=0,
            help="Give up after an outage of this length. Without it, that is 180 before the "
            "client has joined and with --once. Otherwise it waits, for up to a week.",
        ),
    ] = None,
    identity: Annotated[
        bool, _flag("--identity", "Only print this client's line for the others' --peers.")
    ] = False,
    withdraw: Annotated[bool, _flag("--withdraw", "Leave the run, for good.")] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How to read FILE, such as data.decimal."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Take part in a real run until it ends. The same command resumes."""
    if sum([identity, withdraw]) > 1 or not (data or identity or withdraw):
        raise InputError("Give this client's rows as --data, or one of --identity and --withdraw.")

    from hushfed.deployment.client import membership
    from hushfed.runs.folder import FORMAT
    from hushfed.spec.loading import parse_overrides

    if identity:
        line = membership.identity(invitation, state)
        return show({"format": FORMAT, "identity": line}, [line], as_json)
    if withdraw or data is None:
        seconds = membership.PATIENCE if patience is None else patience
        told = membership.withdraw(invitation, state=state, patience=seconds)
        return show({"format": FORMAT, "stopped": "withdrawn", "message": told}, [told], as_json)
    with prints_to_stderr():
        from hushfed.deployment.client import api

        outcome = api.join(
            invitation,
            data,
            state=state,
            code=code or (),
            peers=peers,
            helper=helper,
            once=once,
            follow=follow,
            overrides=parse_overrides(settings or []),
            accept_rehearsal=accept_rehearsal,
            max_epsilon=max_epsilon,
            max_delta=max_delta,
            require_secure_aggregation=require_secure_aggregation,
            min_group=min_group,
            require_own_noise=require_own_noise,
            patience=patience,
            consent=lambda terms: _consent(terms, yes),
            tell=tell,
        )
    return show(outcome, _lines(outcome), as_json)


def _consent(terms: str, yes: bool) -> bool:
    tell(terms)
    if yes:
        return True
    tell("Take part on these terms? [y/N]")
    if not (answer := sys.stdin.readline()):
        raise InputError("Nobody is here to accept the terms. For unattended use, give --yes.")
    return answer.strip().lower() in ("y", "yes")


def _lines(outcome: dict[str, Any]) -> Iterator[str]:
    from hushfed.cli.lines import line
    from hushfed.deployment.client.membership import AFTER_WITHDRAWAL
    from hushfed.privacy.statement import rounded_up
    from hushfed.report.wording import count

    joined = f"{outcome['client']} took part in {count(outcome['rounds'], 'round')}"
    yield line("Run", f"{outcome['name'] or 'not joined'}: {outcome['stopped']}; {joined}")
    if outcome["come_back_at"]:
        yield line("Next", f"Come back at {outcome['come_back_at']}")
    if outcome["problem"]:
        yield line("Note", outcome["problem"])
    if outcome["stopped"] == "revoked":
        yield line("Note", "The operator has revoked this client. It needs a new invitation.")
    if (privacy := outcome["privacy"]) and not privacy["rehearsal"]:
        trusting = ", if the coordinator added the noise" if privacy["trust"] == "central" else ""
        spent = f"ε = {rounded_up(outcome['epsilon_spent'])} at δ = {privacy['delta']:g}"
        yield line("Spent", f"{spent} against those who know its rounds{trusting}")
    if outcome["stopped"] == "withdrawn":
        yield line("Note", AFTER_WITHDRAWAL)
    if outcome["model"]:
        yield line("Model", f"{outcome['model']}, which must stay on this machine")
    if outcome["epsilon_lifetime"]:
        yield line(
            "In all", f"ε = {rounded_up(outcome['epsilon_lifetime'])} over this client's runs"
        )
    if outcome["final"]:
        yield line("Result", outcome["final"])
    if outcome["receipt"]:
        yield line("Receipt", outcome["receipt"])
