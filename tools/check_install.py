"""Installs hushfed outside the checkout, from a wheel and from a git URL, and runs the demo.

    python tools/check_install.py

Nothing is downloaded: each new environment borrows this one's packages, without the extras.
The git URL gives what is committed.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
PACKAGED = ("pyproject.toml", "setup.py", "README.md", "LICENSE")
HIDDEN = ("hushfed", "__editable__", "ray", "tensorboard", "aiohttp", "prometheus", "fastexcel")
BUILT = shutil.ignore_patterns("*.so", "__pycache__")
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")


def run(*command: object, cwd: Path, status: int = 0) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    if done.returncode != status:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def source_copy(folder: Path) -> Path:
    """A build writes beside its source, and would take in what an earlier one left there."""
    shutil.copytree(ROOT / "src/hushfed", folder / "source/src/hushfed", ignore=BUILT)
    for name in PACKAGED:
        shutil.copy(ROOT / name, folder / "source")
    return folder / "source"


def wheel(folder: Path) -> Path:
    run(*PIP, "wheel", *OFFLINE, source_copy(folder), cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def install(source: object, folder: Path) -> Path:
    """The `hushfed` program of a new environment in `folder`."""
    home = folder / ".venv"
    venv.create(home, symlinks=True)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": home, "platbase": home}))
    (borrowed := folder / "borrowed").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(HIDDEN):
            (borrowed / package.name).symlink_to(package)
    (own / "borrowed.pth").write_text(str(borrowed))
    run(home / "bin/python", *PIP[1:], "install", "--no-compile", *OFFLINE, source, cwd=folder)
    return home / "bin/hushfed"


def check(name: str, source: object, folder: Path) -> None:
    program = install(source, folder)
    demo = json.loads(run(program, "demo", "--out", "demo", "--json", cwd=folder))
    verdict = json.loads(run(program, "verify", "demo", "--json", cwd=folder))
    accuracy, epsilon = demo["quality"]["accuracy"], demo["privacy"]["epsilon"]
    print(f"{name}: accuracy {accuracy:.1%} at ε = {epsilon:.3f}, {verdict['status']}")
    print(f"{name}: {demo['engine_reason']}")
    json.loads(run(program, "schema", cwd=folder))
    spec = "demo/doctor-visits.toml"
    for extra, command in {
        "tensorboard": ("simulate", spec, "--set", "run.tensorboard=true"),
        "ray": ("simulate", spec, "--set", "run.backend=ray"),
        "deploy": ("serve", spec, "--set", "authorization=public data"),
    }.items():
        command += ("--out", extra)
        error = json.loads(run(program, *command, "--json", cwd=folder, status=2))["error"]
        if f'pip install "hushfed[{extra}]"' not in error:
            raise RuntimeError(f"No install command in: {error}")
        print(f"{name}: {error}")


if __name__ == "__main__":
    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        check("wheel", wheel(Path(first)), Path(first))
        check("git URL", f"git+{ROOT.as_uri()}", Path(second))
