"""Follows a page of the manual as a reader would: every block, in order, in one folder."""

import io
import re
import shlex
import shutil
from contextlib import redirect_stdout
from importlib.resources import files
from pathlib import Path

from deployment import processes
from deployment.rig import until

from hushfed.cli import run

ROOT = Path(__file__).parents[2]
# What a test cannot repeat in its own process, and where it does run.
RUN_ELSEWHERE = {
    "make install": ".ci/run",
    "make test": ".ci/run",
    "make demo": "test_make_demo",
    "make example": "tests/javascript/test_example.py",
    ". .venv/bin/activate": "test_an_installed_copy_is_whole",
}
# The file, in a server's folder, that shows that it listens.
LISTENING = {"serve": "coordinator/address", "helper": "helper.json"}


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """Each block's language, its code, and the file that it is to be saved as, if any."""
    pattern = r"(?:`([\w.]+\.csv)`:\n\n)?^```(\w*)\n((?:# (\S+\.(?:py|toml))\n)?.*?)^```"
    found = re.findall(pattern, text_of(page), re.DOTALL | re.MULTILINE)
    return [(language, code, before or first) for before, language, code, first in found]


class Reader:
    def __init__(self):
        self.outputs, self.names, self.background = {}, {}, []

    def follow(self, page, **shortened):
        """`shortened` has further flags for a command that would take minutes."""
        for language, code, file in blocks(page):
            if file:
                Path(file).write_text(code, encoding="utf-8")
            elif language == "python":
                exec(code, self.names)
            else:
                assert language == "sh", f"{page} has a block that no test runs: {code}"
                for line in filter(None, code.replace("\\\n", "").splitlines()):
                    words = shlex.split(line, comments=True)
                    self.type(words, shortened)
        return self

    def type(self, words, shortened):
        match words:
            case ["hushfed", "demo", "--out", "demo"]:
                # tests/cli/test_demo.py runs it; what follows needs only its files.
                shutil.copytree(files("hushfed") / "demo", "demo")
            case ["hushfed", "serve" | "helper", *_, "&"]:
                self.start_server(words[1:-1])
            case ["hushfed", *arguments, "&"]:
                self.background.append(processes.start(*arguments))
            case ["hushfed", *arguments, ">", file]:
                self.type(typed := ["hushfed", *arguments], shortened)
                Path(file).write_text(self.outputs[" ".join(typed)])
            case ["hushfed", command, *arguments]:
                with redirect_stdout(io.StringIO()) as out:
                    assert run([command, *arguments, *shortened.get(command, [])]) == 0, words
                self.outputs[" ".join(words)] = out.getvalue()
            case ["wait"]:
                while self.background:
                    assert processes.status(self.background.pop()) == 0
            case _:
                assert " ".join(words) in RUN_ELSEWHERE

    def start_server(self, arguments):
        """It takes a free port on loopback, and the next command waits until it listens."""
        local = ["127.0.0.1" if word == "0.0.0.0" else word for word in arguments]
        self.background.append(server := processes.start(*local, "--port", 0))
        home = next((flag for flag in ("--federation", "--out") if flag in local), local[0])
        sign = Path(local[local.index(home) + 1], LISTENING[local[0]])
        until(lambda: sign.exists() or not server.is_alive())
        assert sign.exists()

    def close(self):
        for process in self.background:
            process.kill()
            process.join()
