"""A virtual environment for each peer, since their requirements conflict."""

import json
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import SCRATCH, RunError

REPORTED = ("hushfed", "torch", "numpy", "opacus", "pfl", "flwr", "ray", "jax", "jaxlib")
LIST_VERSIONS = (
    "import importlib.metadata as m, json;"
    "print(json.dumps({d.name: d.version for d in m.distributions()}))"
)


@dataclass(frozen=True)
class Environment:
    name: str
    requirements: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return SCRATCH / self.name

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def ensure(self) -> None:
        """Install the requirements, unless the same ones were installed to the end before."""
        receipt = self.folder / "requirements.txt"
        wanted = "\n".join(self.requirements) + "\n"
        if receipt.exists() and receipt.read_text() == wanted:
            return
        print(f"Installing {', '.join(self.requirements)} in {self.folder}", file=sys.stderr)
        venv.create(self.folder, clear=True, symlinks=True, with_pip=True)
        command = [str(self.python), "-m", "pip", "install", *self.requirements]
        pip = subprocess.run(command, capture_output=True, text=True, check=False)
        if pip.returncode:
            raise RunError(f"pip failed\n{pip.stderr[-3000:]}")
        receipt.write_text(wanted)


def installed_versions(python: Path) -> dict[str, str]:
    versions = json.loads(subprocess.check_output([python, "-c", LIST_VERSIONS]))
    return {name: versions[name] for name in REPORTED if name in versions}


TORCH = "torch==2.13.0"
PFL = Environment("pfl", (TORCH, "pfl==0.6.0"))
OPACUS = Environment("opacus", (TORCH, "opacus==1.6.0"))
FLOWER = Environment("flower", (TORCH, "flwr[simulation]==1.42.0", "psutil"))
JAX = Environment("jax", ("jax==0.10.2", "jaxlib==0.10.2"))
