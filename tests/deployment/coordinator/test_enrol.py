import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from deployment.rig import CENTRAL, WAIT, Rig, until

from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.protocol.invitation import parse_address, read_invitation

ONE_ROUND = {"training.rounds": 1}
TABLES = {
    "clean": "client,unit,segment\n007,ann,north\n../b,ann,\n",
    "as saved": "Our meters\n\nSegment; Person ;CLIENT\nnorth;ann;007\n;;\n;ann;../b\n",
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_a_table_enrols_many(tmp_path, cli, text):
    (table := tmp_path / "clients.csv").write_text(text)
    made = cli("enrol", tmp_path / "run", "--clients", table, "--out", tmp_path / "out", "--json")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "..%2Fb.invite",
        "007.invite",
    ]
    assert made.json["address"] is None
    assert cli("enrol", tmp_path / "run", "--list", "--json").json["clients"] == [
        {"client": "007", "unit": "ann", "segment": "north", "status": "invited"},
        {"client": "../b", "unit": "ann", "segment": None, "status": "invited"},
    ]


def test_bad_input_enrols_nobody(tmp_path, cli):
    run, out, table = tmp_path / "run", tmp_path / "out", tmp_path / "clients.csv"
    assert cli("enrol", run, "--client", "a", "--unit", "ann", "--out", tmp_path / "a").status == 0
    for rows, why in (("b\na", "enrolled already"), ("b\nb", "'b' 2 times"), ("", "no ")):
        table.write_text(f"client\n{rows}\n")
        outcome = cli("enrol", run, "--clients", table, "--out", out)
        assert outcome.status == 2 and why in outcome.err
    for flags, why in [
        (["--client", "b", "--out", tmp_path / "a"], "exists already"),
        (["--client", "b"], "--out"),
        (["--client", "b", "--unit", "Ann", "--out", out / "b"], "only in spelling"),
        (["--client", "b\x1b[0m", "--out", out / "b"], "cannot be a name"),
        (
            ["--client", "b", "--out", out / "b", "--address", "http://localhost"],
            "no HTTPS address",
        ),
        (["--client", "b", "--out", out / "b", "--authority", "system"], "Give --address"),
        (["--revoke", "aa"], "Did you mean 'a'"),
        ([], "Give one of"),
    ]:
        outcome = cli("enrol", run, *flags)
        assert outcome.status == 2 and why in outcome.err
    assert not list(out.iterdir())
    assert cli("enrol", run, "--list").out.split()[4:] == ["a", "ann", "invited"]


def test_a_persons_devices_share_one_place_in_a_round(tmp_path):
    rig = Rig(tmp_path, CENTRAL | {"privacy.unit": "person", "population.size": 2}, rehearsal=False)
    served = rig.enrol("0", "1", unit="ann").enrol("2", unit="bo").enrol("nobody's").serve()
    assert "with --unit" in str(rig.join("nobody's", tmp_path / "0.npz").exception(WAIT))
    told = []
    joined = [rig.join(name, tell=told.append) for name in "01"]
    until(lambda: sum(line.startswith("Joined") for line in told) == 2)
    rig.finish(served, [*joined, rig.join("2")])
    assert [line["included"] for line in rig.log] == [2, 2, 2]
    assert sum(one.result()["rounds"] for one in joined) == 3


def test_the_log_is_forgotten_after_its_retention_period(tmp_path):
    with closing(Registry(tmp_path)) as registry:
        registry.log("an old client", "joined")
        registry.log("a new client", "joined")
        registry.set("log_days", 2)
    with closing(sqlite3.connect(file := tmp_path / "coordinator/clients.sqlite")) as db, db:
        db.execute("UPDATE log SET time = time - 3 * 86400 WHERE client LIKE '%old%'")
    with closing(Registry(tmp_path)) as registry:
        assert [client for _, client, _ in registry.events(9)] == ["a new client"]
    assert b"an old client" not in file.read_bytes()


def issue(folder, name):
    """An authority's file, and a certificate of it for `name` with its key."""
    keys, now = [ec.generate_private_key(ec.SECP256R1()) for _ in "ab"], datetime.now(UTC)
    names, pem = (
        [x509.Name.from_rfc4514_string(f"CN={n}") for n in "ab"],
        serialization.Encoding.PEM,
    )
    extensions = (
        x509.BasicConstraints(True, None),
        x509.SubjectAlternativeName([x509.DNSName(name)]),
    )
    files = [folder / file for file in ("authority.pem", "own.pem", "own.key")]
    for file, key, subject, extension in zip(files, keys, names, extensions, strict=False):
        span = now - timedelta(days=1), now + timedelta(days=1)
        draft = x509.CertificateBuilder(names[0], subject, key.public_key(), 1, *span)
        file.write_bytes(
            draft.add_extension(extension, False).sign(keys[0], hashes.SHA256()).public_bytes(pem)
        )
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    files[2].write_bytes(keys[1].private_bytes(pem, *plain))
    return files


def test_the_operators_own_certificate_is_pinned_or_checked_by_name(tmp_path):
    authority, certificate, key = issue(tmp_path, "localhost")
    rig = Rig(tmp_path, ONE_ROUND, clients=2, rehearsal=False)
    served, port = rig.serve(certificate=certificate, key=key), parse_address(rig.address).port
    rig.enrol("0").enrol("1", address=f"localhost:{port}", authority=str(authority))
    assert read_invitation(rig.invitation("1")).certificate is None
    misnamed = rig.enrol("x", address=rig.address).join("x", tmp_path / "0.npz")
    assert "does not vouch for" in str(misnamed.exception(WAIT))
    rig.finish(served, [rig.join(name) for name in rig.names])
    assert rig.log[0]["included"] == 2


def test_a_certificate_that_the_invitations_do_not_pin_is_refused(tmp_path):
    _, certificate, key = issue(tmp_path, "localhost")
    refused = Rig(tmp_path).enrol().serve(certificate=certificate, key=key)
    assert "pin another certificate" in str(refused.exception(WAIT))


def test_serve_names_the_extra_that_it_needs(tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    outcome = cli(*Rig(tmp_path).serve_command)
    assert outcome.status == 2 and 'pip install "hushfed[deploy]"' in outcome.err
