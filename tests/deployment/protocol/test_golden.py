"""The golden frames of docs/protocol.md. Any client, in any language, can be held to the files."""

import json
import math
from contextlib import closing
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import pytest
from deployment.rig import WAIT, Rig
from scipy.optimize import brentq
from scipy.stats import norm

import hushfed
from hushfed.deployment.client.link import Link
from hushfed.deployment.protocol import wire
from hushfed.deployment.protocol.invitation import read_invitation
from hushfed.deployment.protocol.terms import read_terms
from hushfed.runs.folder import digest

GOLDEN = Path(__file__).with_name("golden")
VISIT = GOLDEN / "visit"
MANUAL = (Path(__file__).parents[3] / "docs" / "protocol.md").read_text()
EXPECTED = json.loads((VISIT / "expected.json").read_text())
EVERY = {kind.__struct_config__.tag: kind for kind in (*get_args(wire.Up), *get_args(wire.Down))}


def parts(frame):
    header, size = wire.lengths(frame[:16])
    assert len(frame) == 16 + header + size
    return json.loads(frame[16 : 16 + header]), frame[16 + header :]


def message(frame):
    header, payload = parts(frame)
    return msgspec.convert(header, EVERY[header["type"]]), payload


@pytest.mark.parametrize("name", EVERY)
def test_each_message_has_a_frame_that_reads_and_writes_alike_and_is_documented(name):
    frame = (GOLDEN / f"{name}.frame").read_bytes()
    found, payload = message(frame)
    assert type(found) is EVERY[name] and wire.head_of(found, len(payload)) + payload == frame
    for word in (name, *found.__struct_fields__):
        assert f"`{word}`" in MANUAL


def test_a_marked_key_is_ignored_and_any_other_is_refused():
    header = parts((GOLDEN / "place.frame").read_bytes())[0]
    known = wire.decode(json.dumps(header).encode(), wire.DOWN)
    for key in ("_hint", "hint"):
        changed = header | {key: 1, "query": header["query"] | {key: [{}]}}
        terms = json.loads(text := (VISIT / "terms.json").read_bytes())
        terms[key] = terms["stages"][0][key] = terms["_python"]["spec"]["training"][key] = 1
        if key == "_hint":
            assert wire.decode(json.dumps(changed).encode(), wire.DOWN) == known
            assert read_terms(json.dumps(terms).encode()) == read_terms(text)
            continue
        with pytest.raises(wire.WireError, match="hint"):
            wire.decode(json.dumps(changed).encode(), wire.DOWN)
        with pytest.raises(hushfed.RunError, match=r"hint.*Upgrade"):
            read_terms(json.dumps(terms).encode())


def test_the_documented_sums_give_the_visits_epsilon_and_answer():
    terms = json.loads((VISIT / "terms.json").read_text())
    ((stage,), delta), noise = (
        (terms["stages"], terms["privacy"]["delta"]),
        terms["stages"][0]["noise"],
    )
    rounds, apart = stage["rounds"], stage["separation"]
    c = [1, *(np.power(noise["decays"], i) @ noise["scales"] for i in range(rounds - 1))]
    joined = range(0, stage["participations"] * apart, apart)
    mu = math.hypot(*(sum(c[t - j] for j in joined if j <= t) for t in range(rounds)))
    mu /= noise["multiplier"]
    epsilon = brentq(
        lambda e: norm.cdf(mu / 2 - e / mu) - math.exp(e) * norm.cdf(-mu / 2 - e / mu) - delta,
        0,
        99,
    )
    assert epsilon == pytest.approx(EXPECTED["epsilon"], rel=1e-4)

    x, y = np.array(EXPECTED["inputs"]), np.array(EXPECTED["targets"])
    params = np.frombuffer(parts((VISIT / "place.frame").read_bytes())[1], "<f4")
    chances = np.exp(x @ params[:-2].reshape(2, -1).T + params[-2:])
    errors = (chances / chances.sum(1, keepdims=True) - np.eye(2)[y]) / len(y)
    step = -terms["training"]["lr"] * np.r_[(errors.T @ x).ravel(), errors.sum(0)]
    sent = np.frombuffer(parts((VISIT / "answer.frame").read_bytes())[1], "<f4")
    np.testing.assert_allclose(sent, step * stage["clip"] / np.linalg.norm(step), atol=1e-7)


def test_the_client_says_what_the_visit_has(tmp_path, monkeypatch):
    replies = [(wire.Noted(30.0), (VISIT / "terms.json").read_bytes())]
    replies += [message((VISIT / f"{n}.frame").read_bytes()) for n in ("place", "come-back")]
    said = []

    def send(_, sent, payload=b"", most=0):
        said.append((sent, bytes(payload)))
        return replies[len(said) - 1][0], bytearray(replies[len(said) - 1][1])

    monkeypatch.setattr(Link, "send", send)
    rig = Rig(tmp_path, rehearsal=False).enrol("home-7")
    outcome = rig.join("home-7", VISIT / "rows.csv", once=True).result(WAIT)
    assert said[1] == message((VISIT / "check-in.frame").read_bytes())
    answer, values = message((VISIT / "answer.frame").read_bytes())
    assert said[2][0] == answer
    np.testing.assert_allclose(*(np.frombuffer(v, "<f4") for v in (said[2][1], values)), atol=1e-7)
    assert outcome["privacy"]["epsilon"] == pytest.approx(EXPECTED["epsilon"])
    assert json.loads(Path(outcome["receipt"]).read_text())["heads"] == [EXPECTED["head"]]


def test_the_coordinator_says_what_the_visit_has(tmp_path):
    rig = Rig(tmp_path, rehearsal=False).enrol("home-7")
    rig.spec = hushfed.load_spec(VISIT / "spec.toml")
    served = rig.serve(observe=lambda now: 1 / (now.round - 1))  # It ends with its first round.
    invitation = read_invitation(rig.invitation("home-7"))
    with closing(Link(invitation, bytes(32), WAIT, print)) as link:
        text = bytes(link.send(wire.Join("home-7", invitation.secret, bytes(32)), most=1 << 20)[1])

        def sent(name):
            found, payload = message((VISIT / f"{name}.frame").read_bytes())
            return link.send(msgspec.structs.replace(found, terms=digest(text)), payload, 1 << 20)

        (place, params), (later, _) = sent("check-in"), sent("answer")
    assert isinstance(served.exception(WAIT), ZeroDivisionError) and later.reason == "counted"

    def steady(terms):
        """Without the run's id, and the parameters that are fitted anew for each run."""
        shown = wire.without_ignorable(json.loads(terms))
        shown["run"]["id"] = shown["stages"][0]["noise"]["decays"] = None
        shown["stages"][0]["noise"]["scales"] = None
        return shown

    assert steady(text) == steady((VISIT / "terms.json").read_bytes())
    golden, values = message((VISIT / "place.frame").read_bytes())
    for key in ("stage", "round", "member", "clip", "charge", "query", "words"):
        assert getattr(place, key) == getattr(golden, key)
    np.testing.assert_allclose(*(np.frombuffer(v, "<f4") for v in (params, values)), atol=1e-7)
