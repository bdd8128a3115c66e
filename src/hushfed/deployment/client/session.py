"""One `join`: from the terms to the final model, and on to a federation's next run."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from hushfed.deployment.client.answering import Answering
from hushfed.deployment.client.consent import Agreement, Limits
from hushfed.deployment.client.lifetime import lifetime_epsilon
from hushfed.deployment.client.link import Link, OutageError
from hushfed.deployment.client.membership import is_lasting
from hushfed.deployment.client.participant import Participant
from hushfed.deployment.client.state import FINISHED, SILENT, WITHDRAWN, ClientLedger, ClientState
from hushfed.deployment.client.trainer import LocalTrainer
from hushfed.deployment.client.visit import Visitor
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.format1 import pinned_in_format_1
from hushfed.deployment.protocol.invitation import ENDED_FILE, PAUSED_FILE, Invitation
from hushfed.deployment.protocol.storage import make_private_folder
from hushfed.deployment.protocol.terms import read_terms
from hushfed.deployment.protocol.wire import CheatError, DeniedError
from hushfed.errors import InputError, RunError
from hushfed.runs.folder import FORMAT, RunFolder, write_atomically
from hushfed.spec.loading import dump_spec

GONE_AFTER = 7 * 86_400  # Seconds of silence after which a run counts as over.
AFTER_OUTAGE = 600.0  # Seconds, as advice to a client that ends after each visit.
BETWEEN_RUNS = 30.0  # Seconds, also between the attempts of a long outage.
WHILE_BUSY = 30.0
GLANCE = 0.5  # How often a sleeping client looks whether it has withdrawn.
STILL_SILENT = (
    "The coordinator does not answer, so it is down or its run is over. This client goes on "
    "trying, and takes a week of silence as the end. You may stop it at any time."
)


@dataclass(kw_only=True)
class Session:
    invitation: Invitation
    state: ClientState
    ledger: ClientLedger
    link: Link
    limits: Limits
    peers: frozenset[bytes]
    make_trainer: Callable[[Agreement], LocalTrainer]
    consent: Callable[[str], bool] | None
    eligible: Callable[[], bool]
    tell: Callable[[str], None]
    once_within: float | None  # Given for --once: how long a sampled round is waited for.
    outwaits: bool  # Whether a client that has joined waits through an outage of any length.

    agreement: Agreement | None = None
    trainer: LocalTrainer | None = None
    visitor: Visitor | None = None

    def follow(self) -> dict[str, Any]:
        """Run after run, until the federation shuts this client out or has fallen silent."""
        while (outcome := self.take_part())["stopped"] == FINISHED and self._is_lasting():
            if self.state.has(SILENT) and self.state.silent_for() > GONE_AFTER:
                break
            self._sleep(BETWEEN_RUNS)
        return outcome

    def take_part(self) -> dict[str, Any]:
        state, once = self.state, self.once_within is not None
        if state.has(WITHDRAWN):
            return self._outcome(WITHDRAWN)
        if state.has(FINISHED) and not self._is_lasting():
            return self._outcome(FINISHED)
        try:
            while (later := self._through_outages()) and later.reason == "other-run":
                self._sleep(later.seconds)
        except RunError as error:
            if state.has(WITHDRAWN):
                return self._outcome(WITHDRAWN)
            if isinstance(error, DeniedError) and error.code in ("revoked", "withdrawn"):
                return self._outcome(error.code)
            if not isinstance(error, OutageError):
                raise
            if self._is_over():
                return self._outcome(FINISHED)
            if once and state.pinned:
                return self._outcome("waiting", wire.ComeBack("busy", AFTER_OUTAGE), str(error))
            raise
        if state.has(WITHDRAWN):
            return self._outcome(WITHDRAWN)
        return self._outcome("waiting" if later else FINISHED, later)

    def _through_outages(self) -> wire.ComeBack | None:
        """From afar, an end that this client slept through looks like an outage."""
        waits, told = self.outwaits and self.once_within is None, False
        while True:
            try:
                return self._one_run()
            except OutageError:
                is_new = not self.state.has(SILENT)
                if (
                    not (waits and self.state.pinned)
                    or self.state.has(WITHDRAWN)
                    or self._is_over()
                ):
                    raise
                if is_new or not told:
                    self.tell(STILL_SILENT)
                told = True
                self._sleep(BETWEEN_RUNS)

    def _one_run(self) -> wire.ComeBack | None:
        """None once the run is over."""
        invitation, own = self.invitation, self.state.identity.public_key().public_bytes_raw()
        joining = wire.Join(invitation.client, invitation.secret, own)
        text = bytes(self.link.send(joining, most=wire.MOST_EXTRA)[1])
        (self.state.folder / SILENT).unlink(missing_ok=True)
        if self.state.has(FINISHED) and text == self.state.pinned:
            return None
        self.agreement = agreement = self._agreed(text)
        peers = self.peers and self.peers | {own}
        if len(peers) > agreement.plan.population:
            raise InputError(
                f"--peers and this client are {len(peers):,} identities, and the run is "
                f"planned for {agreement.plan.population:,}. Keep only this run's clients in it."
            )
        self.trainer = trainer = self.make_trainer(agreement)
        for note in trainer.notes:
            self.tell(f"Note: {note}")
        self.tell(f"Joined as {invitation.client}.")
        answering = Answering(agreement, trainer, self.state, self.ledger, self.eligible, self.tell)
        if agreement.plan.spec.checks_in:
            self.visitor = Visitor(answering, self.limits.helper_key)
            return self._concluded(answering, *self._visits(self.visitor))
        with self.link.staying_alive():
            participant = Participant(answering, peers, self.limits.least_group)
            return self._concluded(answering, *participant.run(self.link, self.once_within))

    def _visits(self, visitor: Visitor) -> tuple[wire.Down, bytearray]:
        stays, began, before = self.once_within is None, time.monotonic(), len(self.ledger.entries)
        while True:
            word, payload = visitor.visit(self.link, stays)
            if not isinstance(word, wire.ComeBack) or word.reason == "other-run":
                return word, payload
            # A coordinator that is starting, or closing a round, has a new one within moments.
            starting = word.reason == "busy" and time.monotonic() - began < WHILE_BUSY
            if not stays and not (starting and len(self.ledger.entries) == before):
                return word, payload
            self.link.close()
            self._sleep(word.seconds if stays else min(word.seconds, 1.0))
            if self.state.has(WITHDRAWN):
                return word, payload

    def _concluded(
        self, own: Answering, word: wire.Down, payload: bytearray
    ) -> wire.ComeBack | None:
        if isinstance(word, wire.ComeBack):
            return word
        assert isinstance(word, wire.Finished)
        if own.agreement.plan.spec.personalisation:
            personal = own.trainer.personal(own.model_in(payload), self.state.recall(wire.LAST))
            write_atomically(self.state.model, personal, secret=True)
        self._keep_results(own.trainer, word)
        self.ledger.conclude(own.agreement.terms.spec.name, word.head)
        self.state.mark(FINISHED)
        with suppress(RunError):
            self.link.send(wire.Accept(word.turn), patience=0)
        return None

    def _keep_results(self, trainer: LocalTrainer, finished: wire.Finished) -> None:
        """In a folder that `predict` takes, with this client's own copy of any code."""
        folder = RunFolder(self.state.final)
        known = {file.name: file for file in (folder.model, folder.statistics)}
        files = {
            known[file.name]: self.link.fetch(file, trainer.longest_file)
            for file in finished.files
            if file.name in known
        }
        if files:
            files[folder.spec] = dump_spec(trainer.spec).encode()
            files |= {folder.code(role): code.source for role, code in trainer.code.items()}
        for path, content in files.items():
            make_private_folder(path.parent)
            write_atomically(path, content, secret=True)

    def _agreed(self, text: bytes) -> Agreement:
        state, pinned, left = self.state, self.state.pinned, None
        earlier = state.secrets.earlier
        # By its id, whatever the terms: a helper would add this client's two answers in one sum.
        if earlier and read_terms(text)[0].run in {left.run for left in earlier}:
            raise InputError(
                "This client has gone on to a later run, and cannot return to this one."
            )
        accepted = pinned == text
        if pinned and not accepted:
            offered = read_terms(text)[0]
            if old := pinned_in_format_1(pinned):
                accepted = old.upgraded(offered) == offered
                # Or the run began only after an upgrade, and this client has sent nothing.
                allowed = accepted or (old.run_format == 1 and not self.ledger.entries)
            elif allowed := self._is_lasting() and read_terms(pinned)[0].run != offered.run:
                left = Agreement.of(pinned, True).as_spent(bool(self.ledger.entries))
                earlier = (*earlier, left)
            if not allowed:
                raise CheatError("offers another plan than the one that this client pinned")
        agreement = Agreement.of(text, accepted)
        if unmet := list(agreement.unmet(self.limits, earlier)):
            raise InputError("\n".join(unmet))
        shown = agreement.lines(self.limits, earlier)
        if not accepted and self.consent and not self.consent("\n".join(shown)):
            raise InputError("The terms were not accepted. Nothing was read or sent.")
        if left:
            self.ledger.begin_next_run(left)
        if pinned != text:
            state.pin(text)
        return agreement

    def _is_lasting(self) -> bool:
        return is_lasting(self.state.pinned or b"")

    def _is_over(self) -> bool:
        """Whether a coordinator that does not answer has ended its run, as far as one can tell."""
        said = any(map(self.invitation.finds, (ENDED_FILE, PAUSED_FILE)))
        if self.state.pinned is None:
            return said
        return self.state.silent_for() > GONE_AFTER or said or self.state.has(FINISHED)

    def _sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.state.has(WITHDRAWN):
            time.sleep(min(left, GLANCE))

    def _outcome(
        self, stopped: str, later: wire.ComeBack | None = None, problem: str | None = None
    ) -> dict[str, Any]:
        state, entries, agreement = self.state, self.ledger.entries, self.agreement
        if agreement is None and (pinned := state.pinned) and not pinned_in_format_1(pinned):
            agreement = Agreement.of(pinned, True)
        claim, earlier = agreement and agreement.plan.claim, state.secrets.earlier
        rounds = {entry.charge if claim else entry.round for entry in entries if not entry.stage}
        total = None
        if agreement and earlier:
            runs = [*earlier, agreement.as_spent(bool(entries))]
            total = lifetime_epsilon(runs, self.limits.delta)
        due = later and datetime.now(UTC) + timedelta(seconds=later.seconds)
        return {
            "format": FORMAT,
            "name": agreement and agreement.terms.spec.name,
            "client": self.invitation.client,
            "stopped": stopped,
            "reason": later and later.reason,
            "come_back_seconds": later and later.seconds,
            "come_back_at": due and due.isoformat(timespec="seconds"),
            "problem": problem or (self.visitor and self.visitor.problem),
            "rounds": len(rounds),
            "privacy": agreement and msgspec.to_builtins(agreement.statement),
            "epsilon_spent": agreement and agreement.spent(entries),
            "epsilon_lifetime": total if total != float("inf") else None,
            "receipt": str(state.receipt) if state.receipt.exists() else None,
            "model": str(state.model) if state.model.exists() else None,
            "final": str(state.final) if state.final.exists() else None,
        }
