"""A roster that outlives its runs, and clients that keep their total over them."""

import base64
import json
import math
from contextlib import closing
from threading import Event
from types import SimpleNamespace

import pytest
from deployment.rig import CENTRAL, CHECK_IN, WAIT, Rig, gaussian_epsilon, until, weights

import hushfed
from hushfed.deployment.client import session
from hushfed.deployment.client.lifetime import lifetime_epsilon
from hushfed.deployment.client.state import Spent
from hushfed.deployment.coordinator.registry import Member, Registry
from hushfed.deployment.protocol import terms as protocol_terms
from hushfed.deployment.protocol import wire
from hushfed.privacy.accounting import epsilon_of
from hushfed.privacy.costs import Gaussian, Sampled
from hushfed.privacy.events import PoissonGaussian

ONE_ROUND = CENTRAL | {"training.rounds": 1, "training.cohort": 2}


def federated(tmp_path, settings):
    rig = Rig(tmp_path, settings, clients=2, rehearsal=False)
    rig.federation = tmp_path / "federation"
    return rig.enrol()


def test_clients_enrol_once_and_follow_from_run_to_run_within_their_total(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "BETWEEN_RUNS", 0.1)
    rig, shown = federated(tmp_path, ONE_ROUND), []
    one, two, three = (gaussian_epsilon(math.sqrt(runs) / 2) for runs in (1, 2, 3))
    limit = {"max_epsilon": (two + three) / 2, "consent": lambda terms: not shown.append(terms)}
    follower, first = rig.join("0", follow=True, **limit), rig.spec
    for name, settings, total in (("a", {}, None), ("b", CHECK_IN | ONE_ROUND, two)):
        rig.out, rig.spec = tmp_path / name, hushfed.load_spec(first, settings)
        (outcome,), _ = rig.finish(rig.serve(), [rig.join("1")])
        assert outcome["epsilon_spent"] == pytest.approx(one, rel=1e-3)
        assert outcome["epsilon_lifetime"] == (total and pytest.approx(total, rel=1e-3))
        assert hushfed.verify(rig.out, [outcome["receipt"]]).ok
        assert (weights(rig.state("1") / "final") == weights(rig.out)).all()
    assert hushfed.verify(tmp_path / "a", [rig.state("1") / "earlier/1/receipt.json"]).ok
    assert ["earlier runs" in terms for terms in shown] == [False, True]

    rig.out = tmp_path / "c"
    served = rig.serve(observe=lambda _: until(follower.done) and 1 / 0)
    assert "--max-epsilon bounds that total" in str(follower.exception(WAIT))
    assert served.exception(WAIT) and not (rig.state("0") / "earlier/2").exists()
    rig.federation = None
    assert "began with --federation" in str(rig.serve().exception(WAIT))


def test_a_client_never_answers_under_the_id_of_a_run_that_it_has_left(tmp_path, monkeypatch):
    """A helper knows a run by its id, and would put both of the client's answers in one sum."""
    rig = federated(tmp_path, CHECK_IN | ONE_ROUND | {"training.cohort": 1})
    first = rig.spec

    def begin(name, run):
        monkeypatch.setattr(protocol_terms, "secrets", SimpleNamespace(token_hex=lambda n: run * n))
        rig.out, rig.spec = tmp_path / name, hushfed.load_spec(first, {"name": name})

    for name, run in (("a", "aa"), ("b", "bb")):
        begin(name, run)
        served = rig.serve(stay=(stop := Event()))
        until(lambda name=name: (got := rig.once("0"))["name"] == name and got["rounds"])
        stop.set()
        served.result(WAIT)
    begin("c", "aa")
    listening, refused = Event(), Event()
    served = rig.serve(observe=lambda _: listening.set() or (refused.wait(WAIT) and 1 / 0))
    assert listening.wait(WAIT)
    error = rig.join("0", once=True, consent=lambda _: False).exception(WAIT)
    refused.set()
    assert "cannot return to this one" in str(error) and served.exception(WAIT)


def test_a_client_that_has_joined_keeps_its_unit_however_often_it_is_enrolled(tmp_path):
    with closing(Registry(tmp_path)) as registry:
        registry.invite(Member("phone", "ann"), bytes(32))
        registry.redeem(wire.Join("phone", bytes(32), bytes(32)), b"1" * 32, "person")
        for _ in range(2):
            registry.remove("phone", "revoked")
            with pytest.raises(hushfed.InputError, match="cannot change"):
                registry.invite(Member("phone", "bob"), bytes(32))
            registry.invite(Member("phone"), bytes(32))
        with pytest.raises(wire.DeniedError):
            registry.holder_of(b"1" * 32)
        registry.redeem(wire.Join("phone", bytes(32), bytes(32)), b"2" * 32, "person")
        assert registry.holder_of(b"2" * 32).unit == "ann"


def test_a_back_end_mints_invitations_and_a_finished_run_still_hands_out_its_model(tmp_path):
    rig = federated(tmp_path, CHECK_IN | ONE_ROUND)
    served, new = rig.serve(), json.dumps({"client": "app", "segment": "north"})
    password = base64.b64encode(f"me:{rig.token.split()[1]}".encode()).decode()
    for given in ("", f"Basic {password}"):
        assert rig.post("/invitations", new, given)[0] == 401
    status, invitation = rig.post("/invitations", new, rig.token)
    assert status == 201 and rig.metric('hushfed_clients{status="invited"}') == 3
    for body, why in ((new, b"enrolled already"), ("{", b"truncated"), ('{"client":""}', b"name")):
        assert why in rig.post("/invitations", body, rig.token)[1]
    rig.invitation("app").write_bytes(invitation)
    for name in ("app", "0"):
        assert rig.once(name, data=tmp_path / "0.npz")["reason"] == "counted"
    assert served.result(WAIT).deployment["segments"] == {"north": 1}

    served = rig.serve(stay=(stop := Event()))
    assert rig.once("1")["final"] and "not confirmed" not in hushfed.withdraw(rig.invitation("1"))
    assert rig.metric('hushfed_clients{status="withdrawn"}') == 1
    stop.set()
    assert served.result(WAIT).stopped == "rounds"


def test_the_total_is_a_filter_whose_kind_the_first_run_fixes():
    def spent(*cost, unit="client"):
        return Spent(terms="", name="", run="", cost=cost, unit=unit, adjacency="zero-out")

    plain, steps = (
        spent(Gaussian(0.25)),
        spent(Sampled(PoissonGaussian(rate=0.1, multiplier=2), 50)),
    )
    assert lifetime_epsilon([plain, spent(), plain], 1e-5) == pytest.approx(
        gaussian_epsilon(0.5**0.5)
    )
    fixed_in_advance = epsilon_of(steps.cost + plain.cost, 1e-5)
    assert fixed_in_advance < lifetime_epsilon([steps, plain], 1e-5) < 1.3 * fixed_in_advance
    for later in (
        steps,
        spent(Gaussian(0.25), unit="person"),
        Spent(terms="", name="", run="", cost=None),
    ):
        assert lifetime_epsilon([plain, later], 1e-5) == math.inf
