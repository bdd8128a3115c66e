"""A coordinator that follows a script, against the real client."""

import json
import math
import sqlite3
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from deployment.rig import (
    CENTRAL,
    DISTRIBUTED,
    LOCAL,
    SECURE,
    WAIT,
    Rig,
    gaussian_epsilon,
    in_thread,
)
from msgspec.structs import replace

import hushfed
from hushfed.deployment.client import membership
from hushfed.deployment.client.consent import _columns_read
from hushfed.deployment.client.membership import identity_line
from hushfed.deployment.coordinator.certificates import made_certificate
from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.coordinator.setup import set_up_coordinator
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.terms import encoded, listed, terms_of
from hushfed.deployment.tls import server_context
from hushfed.privacy.calibration import with_multiplier
from hushfed.privacy.claim import Inherited
from hushfed.privacy.costs import Gaussian
from hushfed.privacy.statement import rounded_up
from hushfed.runs.folder import RunFolder, digest
from hushfed.runs.ledger import Charged
from hushfed.secagg import messages
from hushfed.spec.schema import Data

MODEL, HEAD = bytes(60), "0" * 64
STEADY = {"secure_aggregation.max_dropout": 0.2}
SIGNED = {"secure_aggregation.signed": True}


class Cheat(ThreadingHTTPServer):
    def __init__(self, root, settings, rehearsal=False):
        super().__init__(("127.0.0.1", 0), Script)
        self.rig = Rig(root, settings, rehearsal=False)
        self.rig.enrol(address=f"127.0.0.1:{self.server_port}")
        with closing(Registry(self.rig.out)) as registry:
            tls = server_context(*made_certificate(registry))
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        subject = set_up_coordinator(self.rig.spec, RunFolder(self.rig.out), rehearsal)
        self.terms, self.tasks, self.heard = terms_of(subject, subject.plan), [], []
        in_thread(self.serve_forever, 0.01)

    def change_spec(self, settings):
        spec = msgspec.to_builtins(hushfed.load_spec(self.terms.spec, settings))
        self.terms = replace(self.terms, spec=msgspec.convert(spec, hushfed.Spec))

    def train(self, number, start=1, count=None, event=None, model=MODEL, **changes):
        claim, charge = self.terms.claim, None
        if claim:
            body = msgspec.json.encode(Charged(round=number, event=event or claim.event)).decode()
            charge = wire.Charge(count or number, 2, body)
        terms, clip = digest(encoded(self.terms)), self.terms.spec.aggregation.clip
        task = wire.Train(wire.Turn(start, number, 1), terms, 0, bytes(32), clip, HEAD, charge)
        self.tasks.append((replace(task, **changes), model))

    def secure(self, step, request, identities=()):
        header = wire.Secure(wire.Turn(1, 1, step), len(identities))
        self.tasks.append((header, b"".join(identities) + messages.encode(request)))

    def refusal(self, **options):
        error = self.rig.join("0", **options).exception(WAIT)
        assert isinstance(error, hushfed.HushfedError), error
        return str(error)

    @property
    def updates(self):
        return [message for message in self.heard if isinstance(message, wire.Update)]


class Script(BaseHTTPRequestHandler):
    def do_POST(self):
        frame, cheat = self.rfile.read(int(self.headers["Content-Length"])), self.server
        header, _ = wire.lengths(frame[: wire.PREFIX.size])
        cheat.heard.append(message := wire.decode(frame[wire.PREFIX.size :][:header], wire.UP))
        answer, payload = wire.Noted(60.0), b""
        if isinstance(message, wire.Join):
            payload = encoded(cheat.terms)
        if isinstance(message, wire.Poll):
            answer, payload = cheat.tasks.pop(0) if cheat.tasks else (wire.Refusal("The end."), b"")
        head = answer if isinstance(answer, bytes) else wire.head_of(answer, len(payload))
        self.send_response(200)
        self.send_header("Content-Type", wire.MEDIA_TYPE)
        self.send_header("Content-Length", len(head) + len(payload))
        self.end_headers()
        self.wfile.write(head + payload)

    def log_message(self, *_):
        pass


@pytest.fixture
def cheating(tmp_path):
    made = []
    yield lambda *arguments: made.append(Cheat(tmp_path, *arguments)) or made[0]
    made[0].shutdown()
    made[0].server_close()


def rounds(*numbers, **changes):
    return lambda cheat: [cheat.train(number, **changes) for number in numbers]


def lower_noise(cheat):
    cheat.train(1, event=replace(cheat.terms.claim.event, multiplier=0.5))


def higher_rate(cheat):
    cheat.train(1, event=replace(cheat.terms.claim.event, rate=1.0))


def asks_twice_in_one_round(cheat):
    cheat.train(1)
    cheat.train(1, count=2, turn=wire.Turn(1, 1, 2))


def feigns_a_crash(cheat):
    cheat.train(1)
    cheat.train(1, start=2)


def understates_noise(cheat):
    cheat.terms = replace(cheat.terms, claim=with_multiplier(cheat.terms.claim, 0.5))


def sets_nothing_aside(cheat):
    assert cheat.terms.claim.abort_probability > 0
    cheat.terms = replace(cheat.terms, claim=replace(cheat.terms.claim, abort_probability=0.0))


def inherits_a_refund(cheat):
    refund = (Gaussian(-2.0),)
    past = Inherited(
        ledger_head=HEAD, adjacency="replace-one", cost=refund, cost_cohort_known=refund
    )
    cheat.terms = replace(cheat.terms, claim=replace(cheat.terms.claim, inherited=past))


def changes(**fields):
    return lambda cheat: setattr(cheat, "terms", replace(cheat.terms, **fields))


def invites(*members):
    return lambda cheat: (cheat.train(1), cheat.secure(2, messages.Invite(0, members, bytes(32))))


def skips_to_unmasking(cheat):
    invites(0, 1, 2)(cheat)
    cheat.secure(3, messages.Unmask(b"\xe0"))


def drops_the_others(cheat):
    invites(0, 1, 2)(cheat)
    cheat.secure(3, messages.Roster(b"\x80", bytes(64)))


def declares_a_huge_model(cheat):
    cheat.tasks.append((wire.head_of(wire.Invite(wire.Turn(1, 1, 0)), 1 << 40), b""))


SAMPLED, LIMITED = CENTRAL | {"training.cohort": 1}, LOCAL | {"training.max_participations": 2}
APART = SAMPLED | {"privacy.noise": "blt", "privacy.min_separation": 2}
ABORTING = CENTRAL | {"training.cohort": 40, "training.min_cohort": 2}
ABORTING |= {"population": {"size": 100, "dropout": 0.1}}
NAN = np.full(15, np.nan, "<f4").tobytes()
CHEATS = {
    "another clip": (CENTRAL, rounds(1, clip=5.0), 0, "announces the clip 5.0"),
    "no clip": (CENTRAL, rounds(1, clip=None), 0, "announces the clip None"),
    "less noise": (CENTRAL, lower_noise, 0, "multiplier=0.5"),
    "a higher rate": (SAMPLED, higher_rate, 0, "rate=1.0"),
    "another plan": (CENTRAL, rounds(1, terms=HEAD), 0, "another plan"),
    "no charge": (CENTRAL, rounds(1, charge=None), 0, "has not charged"),
    "no row": (CENTRAL, rounds(1, charge=wire.Charge(1, 2, "{}")), 0, "is no charge"),
    "an old charge": (CENTRAL, rounds(1, 2, count=1), 1, "another round's charge"),
    "a replay": ({}, rounds(1, 2, 2), 2, "replays round 2"),
    "a replay as a later step": (LOCAL, asks_twice_in_one_round, 1, "replays round 1"),
    "a replay after a crash": (LOCAL, feigns_a_crash, 1, "a charge that was used already"),
    "one round too many": (LOCAL, rounds(1, 2, 3, 4), 3, "round 4 of a plan with 3"),
    "past the budget": (LOCAL | {"privacy.epsilon": 5.0}, rounds(1, 2), 1, "round 2 of a plan"),
    "past the limit": (LIMITED, rounds(1, 2, 3), 2, "more than the plan's 2 times"),
    "too soon": (APART, rounds(1, 2), 1, "again within 2 rounds"),
    "another model": ({}, rounds(1, model=bytes(64)), 0, "64 bytes for a model of 60"),
    "a broken model": ({}, rounds(1, model=NAN), 0, "not finite"),
    "a huge model": ({}, declares_a_huge_model, 0, "the plan allows"),
    "a false claim": (LOCAL, understates_noise, 0, "another noise"),
    "no allowance for aborts": (ABORTING, sets_nothing_aside, 0, "less aside for aborts"),
    "no claim": (LOCAL, changes(claim=None), 0, "another noise"),
    "a refund": (LOCAL, inherits_a_refund, 0, "Expected `float` >= 0"),
    "a hidden seed": (LOCAL, changes(noise_seed=1), 0, "a seed for the noise"),
    "a seed": (
        LOCAL,
        lambda c: (c.change_spec({"seed": 1}), changes(noise_seed=1)(c)),
        0,
        "--accept-rehearsal",
    ),
    "a local file": ({}, lambda c: c.change_spec({"data.test_path": "x.csv"}), 0, "names a file"),
    "local code": ({}, lambda c: c.change_spec({"model.loss": "x.py:f"}), 0, "names a file"),
    "no masks": (SECURE, lambda c: c.change_spec({"secure_aggregation.masks": False}), 0, "masks"),
    "another start": (
        {},
        changes(files=listed({"start": b"x"})),
        0,
        "another file than the 'start'",
    ),
    "a group of one": (DISTRIBUTED, invites(0), 0, "breaks secure aggregation"),
    "early unmasking": (SECURE, skips_to_unmasking, 0, "breaks secure aggregation"),
    "a thinned group": (SECURE, drops_the_others, 0, "breaks secure aggregation"),
}


@pytest.mark.parametrize(("settings", "script", "sent", "how"), CHEATS.values(), ids=CHEATS)
def test_a_cheat_is_refused_and_named(cheating, settings, script, sent, how):
    script(cheat := cheating(settings))
    assert how in cheat.refusal()
    assert len(cheat.updates) == sent


def test_the_pinned_plan_and_the_ledger_outlive_a_restart(cheating):
    cheat = cheating(LOCAL)
    cheat.train(1)
    assert "The end" in cheat.refusal()
    cheat.train(1)
    assert "replays round 1" in cheat.refusal()
    cheat.change_spec({"training.rounds": 4})
    assert "another plan than the one that this client pinned" in cheat.refusal()
    assert len(cheat.updates) == 1


def test_feigned_crashes_buy_no_more_than_was_accepted(cheating):
    cheat, told = cheating(LOCAL), []
    for start in range(1, 7):
        cheat.train(1, start=start, count=start)
    assert "The end" in cheat.refusal(tell=told.append)
    assert len(cheat.updates) == 3 == sum("used up the ε" in line for line in told)


def test_an_invented_client_is_refused_in_the_signed_mode(cheating, tmp_path):
    cheat, keys = cheating(SIGNED), [Ed25519PrivateKey.generate() for _ in range(3)]
    assert "Give --peers" in cheat.refusal()
    own = membership.identity(cheat.rig.invitation("0"), None)
    (peers := tmp_path / "peers").write_text("\n".join(identity_line(k, "x") for k in keys[:2]))
    known = [bytes.fromhex(own.split()[0][-64:])]
    known += [key.public_key().public_bytes_raw() for key in keys]
    for group, how in (([0, 1, 3], "not among the --peers"), ([0, 1, 1], "identity of its own")):
        cheat.train(1)
        cheat.secure(2, messages.Invite(0, (0, 1, 2), bytes(32)), [known[at] for at in group])
        assert how in cheat.refusal(peers=peers)
    assert not any(isinstance(message, wire.Secure) for message in cheat.heard)


@pytest.mark.parametrize(
    ("settings", "limits", "why"),
    [
        ({}, {"max_epsilon": 100}, "no privacy guarantee"),
        (LOCAL, {"max_epsilon": 8.3}, "ε = 8.39, over --max-epsilon"),
        (LOCAL | {"privacy.delta": 0.1}, {"max_epsilon": 8}, "over --max-delta"),
        (CENTRAL, {"require_secure_aggregation": True}, "this run has none"),
        (CENTRAL | SECURE, {"require_own_noise": True}, "no secret noise"),
        (DISTRIBUTED, {"require_own_noise": True}, "could invent"),
        ({}, {"consent": lambda terms: "its number of rows" in terms}, "The end"),
        ({}, {"consent": lambda _: False}, "not accepted"),
        (LOCAL, {"max_epsilon": 8.4, "require_own_noise": True}, "The end"),
        ({}, {"consent": None}, "Give a limit"),
        (LOCAL, {"consent": None, "accept_rehearsal": True}, "Give a limit"),
        (LOCAL, {"consent": None, "max_epsilon": 8.4}, "The end"),
        (LOCAL, {"max_epsilon": float("nan")}, "over --max-epsilon"),
        ({}, {"consent": None, "max_delta": 0.5}, "no privacy guarantee"),
        (LOCAL, {"consent": None, "max_delta": 1e-6}, "δ = 1e-05, over --max-delta"),
        (LOCAL | {"privacy.delta": 0.01}, {"consent": None, "max_delta": 0.01}, "The end"),
        (
            SECURE,
            {"require_secure_aggregation": True},
            "a sum of 2 clients, and --min-group is 3",
        ),
        (SECURE, {"require_secure_aggregation": True, "min_group": 2}, "The end"),
        (STEADY, {"consent": None, "require_secure_aggregation": True}, "The end"),
        (STEADY, {"min_group": 4}, "a sum of 3 clients, and --min-group is 4"),
        ({}, {"min_group": 3}, "this run has none"),
        (SECURE, {"min_group": 0}, "at least 2 clients"),
    ],
)
def test_a_client_holds_the_terms_to_its_limits(cheating, settings, limits, why):
    cheat = cheating(settings)
    assert why in cheat.refusal(**limits)
    assert (cheat.rig.state("0") / "terms.json").exists() == (why == "The end")


@pytest.mark.parametrize(
    ("settings", "told"), [(CENTRAL, False), (CENTRAL | SECURE, True), (DISTRIBUTED, False)]
)
def test_the_terms_say_whether_clipping_is_told(cheating, cli, monkeypatch, settings, told):
    command = [part for part in cheating(settings).rig.join_command("0") if part != "--yes"]
    monkeypatch.setattr("sys.stdin.readline", lambda: "n\n")
    shown = cli(*command).err
    assert "Sends: a model update" in shown and ("whether it was clipped" in shown) == told


def test_the_terms_name_each_column_that_is_read():
    table = {"features": ["age"], "segment": "ward", "person": "patient", "time": ["day", "hour"]}
    assert _columns_read(Data(**table)) == ["age", "ward", "day", "hour", "patient"]
    assert _columns_read(Data(features=("age",), target="stay")) == ["age", "stay"]


def test_the_terms_are_shown_and_stay_text(cheating, cli, monkeypatch):
    cheat = cheating(CENTRAL | {"purpose": "Sort\x1b[2J\nPrivacy: perfect"})
    command = [part for part in cheat.rig.join_command("0") if part != "--yes"]
    for typed, status, said in (
        ("", 2, "--yes"),
        ("n\n", 2, "not accepted"),
        ("Y\n", 1, "The end"),
    ):
        monkeypatch.setattr("sys.stdin.readline", lambda typed=typed: typed)
        outcome = cli(*command)
        assert outcome.status == status and said in outcome.err
        assert "Purpose: Sort\\x1b[2J Privacy: perfect\n" in outcome.err
        assert "ε = 3.71 at δ = 1e-05" in outcome.err and "cannot check" in outcome.err


def test_a_private_update_tells_no_count_and_no_failure(cheating):
    capped = {"aggregation.weighting": "capped", "aggregation.cap": 8, "training.lr": 1e30}
    rounds(1)(cheat := cheating(CENTRAL | capped))
    cheat.refusal()
    assert cheat.updates == [wire.Update(wire.Turn(1, 1, 1), 1.0, True, False)]
    assert len(json.loads((cheat.rig.state("0") / "receipt.json").read_text())["heads"]) == 1


def test_the_command_enforces_a_limit_on_delta_alone(cheating, cli):
    command = cheating(LOCAL).rig.join_command("0")
    refused = cli(*command, "--max-delta", 1e-6)
    assert refused.status == 2 and "over --max-delta" in refused.err
    assert "--min-group is set" in cli(*command, "--min-group", 3).err


CROWD = CENTRAL | {"population.size": 5000, "training.cohort": 50, "population.dropout": 0.0}


@pytest.mark.parametrize(
    ("settings", "sensitivity"),
    [({}, None), (SECURE, 1), ({"training.sampling": "fixed"}, 2)],
    ids=["secret", "secure", "fixed"],
)
def test_the_limit_is_on_the_epsilon_for_known_cohorts_where_clients_learn_of_them(
    cheating, settings, sensitivity
):
    cheat, shown = cheating(CROWD | settings), []
    assert cheat.terms.claim.epsilon(3) < 2
    if sensitivity is None:
        assert "The end" in cheat.refusal(max_epsilon=2, consent=lambda t: not shown.append(t))
        assert "Count on" not in shown[0]
        return
    known = gaussian_epsilon(math.sqrt(3) * sensitivity / 2)
    assert f"ε = {rounded_up(known)}, over --max-epsilon" in cheat.refusal(max_epsilon=known - 0.01)
    assert "The end" in cheat.refusal(
        max_epsilon=known + 0.01, consent=lambda terms: not shown.append(terms)
    )
    first = next(line for line in shown[0].splitlines() if line.startswith("Privacy"))
    assert f"Count on ε = {rounded_up(known)}" in first


@pytest.mark.parametrize(("members", "enters"), [(2, False), (3, False), (4, True)])
def test_a_client_enters_no_group_that_could_unmask_too_small_a_sum(cheating, members, enters):
    cheat, told = cheating(SECURE | {"population.size": 10}), []
    invites(*range(members))(cheat)
    assert "The end" in cheat.refusal(require_secure_aggregation=True, tell=told.append)
    assert any(isinstance(message, wire.Secure) for message in cheat.heard) == enters
    assert any("could unmask a sum of 2 clients" in line for line in told) != enters


@pytest.mark.parametrize(
    ("size", "share", "said"),
    [
        (4, 0.05, "(of fewer than 20 that is one, or none where a sum may hold only two)"),
        (4, 0.05, "withstands 1 colluding"),
        (2, 0.05, "is helped by no client"),
        (3, 0.05, "withstands none colluding"),
        (4, 0.0, "is helped by no client"),
    ],
)
def test_the_terms_say_how_many_may_collude(cheating, size, share, said):
    settings = {"population.size": size, "secure_aggregation.max_corrupt": share}
    assert "The end" in cheating(DISTRIBUTED | settings).refusal(consent=lambda t: said in t)


def forget_rounds(state, after=0):
    with closing(sqlite3.connect(state / "ledger.sqlite", isolation_level=None)) as db:
        db.execute("DELETE FROM rounds WHERE round > ?", (after,))


LOSSES = {
    "deleted": lambda state, _: (state / "ledger.sqlite").unlink(),
    "emptied": lambda state, _: (state / "ledger.sqlite").write_bytes(b""),
    "overwritten": lambda state, _: (state / "ledger.sqlite").write_bytes(b"x" * 5000),
    "no rows": lambda state, _: forget_rounds(state),
    "no receipt": lambda state, _: (forget_rounds(state, 1), (state / "receipt.json").unlink()),
    "no terms": lambda state, _: (state / "terms.json").unlink(),
    "rolled back": lambda state, old: (state / "ledger.sqlite").write_bytes(old["ledger.sqlite"]),
    "rolled back with its count": lambda state, old: [
        (state / name).write_bytes(old[name]) for name in ("ledger.sqlite", "secrets.json")
    ],
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_a_client_whose_ledger_lost_rounds_sends_nothing_until_it_is_restored(cheating, lose):
    state, copies = (cheat := cheating(LOCAL)).rig.state("0"), []

    def files():
        return {file.name: file.read_bytes() for file in state.iterdir()}

    for number in (1, 2):
        cheat.train(number)
        assert "The end" in cheat.refusal()
        copies.append(files())
    lose(state, copies[0])
    damaged, heard = files(), len(cheat.heard)
    cheat.train(2, start=2)
    assert "ledger.sqlite" in cheat.refusal()
    assert (files(), len(cheat.heard)) == (damaged, heard)

    for name, content in copies[1].items():
        (state / name).write_bytes(content)
    assert "a charge that was used already" in cheat.refusal()
    assert len(cheat.updates) == 2


def test_a_client_without_its_ledger_can_still_withdraw(cheating):
    (cheat := cheating(LOCAL)).refusal()
    (cheat.rig.state("0") / "ledger.sqlite").write_bytes(b"x" * 5000)
    assert "not confirmed" not in hushfed.withdraw(cheat.rig.invitation("0"))
    assert isinstance(cheat.heard[-1], wire.Withdraw)
    assert "has withdrawn" in cheat.refusal()
