"""`hushfed helper` as a real process, and its state under a kill at every write."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import msgspec
import pytest

from hushfed.deployment.helper.files import BATCH_ROUTE, read_access, read_helper
from hushfed.deployment.helper.link import HelperLink
from hushfed.deployment.helper.state import HelperState
from hushfed.deployment.tls import client_context, self_signed
from hushfed.errors import InputError, RunError
from hushfed.secagg.helper import (
    HelperRound,
    HelperTerms,
    StageTerms,
    batch_of,
    masked_upload,
    unmasked_sum,
)
from hushfed.secagg.messages import PeerError

NOISE = {"bound": 1000, "multiplier": 2.0, "decays": (0.9,), "scales": (0.5,)}


def round_of(number=1, run=b"r", **stage):
    terms = HelperTerms(run=run * 32, stages=(StageTerms(rounds=4, batch=3, **stage),))
    return HelperRound(terms=terms, stage=0, number=number, words=20, context=bytes(32))


def ones(round_, key, count=3):
    vector = round_.shape.zeros()
    vector.words[:] = 1
    return [masked_upload(round_, vector, key) for _ in range(count)]


@contextmanager
def helping(folder):
    command = [sys.executable, "-m", "hushfed", "helper", str(folder), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline().startswith("Helping at https://127.0.0.1:")
            yield process
        finally:
            process.kill()


def link_with(folder, **changes):
    record = json.loads((folder / "coordinator.json").read_text()) | changes
    (copy := folder.parent / "copy.json").write_text(json.dumps(record))
    return HelperLink(copy, gives_up=lambda: True)


def test_a_real_helper_sums_refuses_and_remembers_after_a_kill(tmp_path):
    folder = tmp_path / "helper"
    with helping(folder):
        link, key = link_with(folder), read_helper(folder / "helper.json").key
        link.check()
        assert "token" not in (folder / "helper.json").read_text()
        assert (folder / "coordinator.json").stat().st_mode & 0o077 == 0
        with pytest.raises(InputError, match=r"token.*Give the coordinator\.json"):
            HelperLink(folder / "helper.json")

        uploads = ones(plain := round_of(run=b"p"), key)
        assert link.ask(batch_of(plain, [os.urandom(80), *uploads])).places == (0,)
        total = unmasked_sum(plain, uploads, link.ask(batch_of(plain, uploads)))
        assert total.words.tolist() == [3] * 20

        first = round_of(**NOISE)
        masks = link.ask(batch := batch_of(first, ones(first, key)))
        with pytest.raises(RunError, match="token is not this helper's"):
            link_with(folder, token="A" * 43 + "=").ask(batch)
        other = self_signed(tmp_path, "another")[0].read_text()
        with pytest.raises(RunError, match="another certificate"):
            link_with(folder, certificate=other).check()
        access = read_access(folder / "coordinator.json")
        past_the_last = msgspec.to_builtins(batch, builtin_types=[bytes])
        past_the_last["round"]["number"] = 5
        for content in (b"\xc1", msgspec.msgpack.encode(past_the_last)):
            response = httpx.post(
                access.address + BATCH_ROUTE,
                content=content,
                headers={"Authorization": f"Bearer {access.token.hex()}"},
                verify=client_context(access.certificate, None),
                trust_env=False,
            )
            assert response.status_code == 409
        assert "not one of the 4 agreed" in response.text

    with pytest.raises(RunError, match="does not answer"):
        link.check()
    with helping(folder) as process:
        assert link.ask(batch) == masks
        for asked, cause in [
            (first, "no second batch"),
            (round_of(3, **NOISE), "Round 2 comes before"),
            (round_of(2, **NOISE | {"scales": (0.1,)}), "not the terms"),
        ]:
            with pytest.raises(RunError, match=cause):
                link.ask(batch_of(asked, ones(asked, key)))
        process.terminate()
        assert process.wait(30) == 0


def answers_of_a_process_killed_at(write, folder, batches):
    """It dies before that statement of SQL, or before it sends that answer."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            steps = iter(range(write, -1, -1))

            def step(*_):
                if not next(steps):
                    os.kill(os.getpid(), signal.SIGKILL)

            state = HelperState(folder)
            state._database.set_trace_callback(step)
            for batch in batches:
                total = state.answer(batch).total
                step()
                os.write(writing, total)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        sent = pipe.read()
    killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    return [sent[at : at + 80] for at in range(0, len(sent), 80)], killed


@pytest.mark.parametrize("seeded", [False, True])
def test_a_kill_at_any_write_releases_no_second_noise_and_keeps_the_buffers(tmp_path, seeded):
    noise, outcomes = NOISE | {"rehearsal_key": bytes(32 * seeded)}, set()
    for write in range(100):
        (folder := tmp_path / str(write)).mkdir()
        with closing(HelperState(folder)) as state:
            rounds = [round_of(number, **noise) for number in (1, 2, 3)]
            uploads = [ones(round_, state.key) for round_ in rounds]
        batches = list(map(batch_of, rounds, uploads))
        sent, killed = answers_of_a_process_killed_at(write, folder, batches[:2])
        with closing(HelperState(folder)) as state:
            for round_, batch, total in zip(rounds, batches, sent, strict=False):
                try:
                    assert state.answer(batch).total == total
                except PeerError:  # A later round was stored.
                    assert round_.number == 1
                with pytest.raises(PeerError, match="no second batch"):
                    state.answer(batch_of(round_, ones(round_, state.key)))
            last = [state.answer(batch) for batch in batches[len(sent) :]][-1]
        outcomes.add(unmasked_sum(rounds[2], uploads[2], last).words.tobytes())
        if not killed:
            break
    assert (len(sent), write > 10) == (2, True)
    assert len(outcomes) == (1 if seeded else write + 1)
