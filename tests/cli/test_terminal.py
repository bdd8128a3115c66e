"""Completion, colour, and what reaches a terminal or a pipe."""

import io
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hushfed.cli import main
from hushfed.cli.output import printable
from hushfed.cli.progress import progress_bar

COLOUR = re.compile(r"\x1b\[(\d+;)*[39][0-8][;m]")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, name="run", **variables):
    for variable in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(variable, raising=False)
    for variable, value in ({"TERM": "xterm"} | variables).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar(name) as observe:
        for number in range(1001):
            observe(SimpleNamespace(round=number, planned=1000, quality=None, epsilon=1.0))
    return stream.getvalue()


def test_no_color_takes_the_colour_off_a_terminal(monkeypatch):
    assert COLOUR.search(shown(monkeypatch, Terminal()))
    plain = shown(monkeypatch, Terminal(), NO_COLOR="1")
    assert "round 1000/1000" in plain
    assert not COLOUR.search(plain)


def test_a_pipe_gets_a_few_plain_lines(monkeypatch):
    text = shown(monkeypatch, io.StringIO())
    assert (len(text.splitlines()), "\x1b" in text, "\r" in text) == (6, False, False)


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_a_name_stays_text(monkeypatch, stream):
    text = shown(monkeypatch, stream(), name="[/red]:smile:\x1b]0;x\x07\nround 9")
    assert r"[/red]:smile:\x1b]0;x\x07\nround 9" in text


def test_text_cannot_be_reversed_or_overwritten():
    assert printable("é\u202e1\r\x9b\u2028") == r"é\u202e1\r\x9b\u2028"


def test_a_traceback_stays_text(cli, monkeypatch):
    def faulty(*_):
        raise ValueError("\x1b[2J")

    monkeypatch.setattr("hushfed.cli.plan.read_spec", faulty)
    failed = cli("plan", "spec.toml")
    assert ("Traceback" in failed.err, "\x1b" in failed.err) == (True, False)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("hushfed sim", "simulate"),
        ("hushfed simulate s.toml --resu", "--resume"),
        ("hushfed plan s.toml --set privacy.noise_m", "privacy.noise_multiplier="),
    ],
)
def test_the_shell_is_told_what_can_follow(monkeypatch, capsys, typed, offered):
    monkeypatch.setenv("_HUSHFED_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    with pytest.raises(SystemExit):
        main()
    assert capsys.readouterr().out.split() == [offered]


def test_bash_completes_with_the_script_that_is_shown(tmp_path):
    program = tmp_path / "hushfed"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m hushfed "$@"\n')
    program.chmod(0o755)
    script = """eval "$(hushfed --show-completion)"; COMP_WORDS=(hushfed ver); COMP_CWORD=1
        _hushfed_completion hushfed; echo "${COMPREPLY[@]}" """
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout == "verify\n", done.stderr
