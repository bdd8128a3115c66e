"""Four hospitals and their coordinator, as five processes on this machine.

    python examples/hospitals/run.py heart_disease_4_hospitals.csv --out hospitals

See README.md beside this file for the table.
"""

import argparse
import shutil
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from hushfed.data.files import existing
from hushfed.data.sources import open_table
from hushfed.errors import HushfedError
from hushfed.spec.schema import Data

HUSHFED = [sys.executable, "-m", "hushfed"]
FEATURES = ("age", "sex", "cp", "trestbps", "thalach", "exang", "oldpeak")


def split(source: Path, out: Path) -> list[str]:
    """Give each hospital a file with its own patients."""
    table = open_table(existing(source), Data(client="hospital", target="num", missing=("?",)))
    columns = {name: table.number(name) for name in FEATURES}
    disease, found = (table.number("num") > 0).cast(pl.Int8), table.codes("hospital")
    patients = table.collect(table.frame.select(**columns, disease=disease))
    (out / "sites").mkdir(parents=True)
    names = found.names.tolist()
    for code, name in enumerate(names):
        if not str(name).isalnum():
            sys.exit(f"{name!r} cannot name a hospital's file. Use letters and digits.")
        patients.filter(found.codes == code).write_csv(out / "sites" / f"{name}.csv")
    return names


def output_of(folder: Path, *arguments: str) -> str:
    done = subprocess.run([*HUSHFED, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout or done.returncode)
    return done.stdout


def federate(out: Path, sites: list[str], task: str) -> None:
    """Serve TASK.toml from a folder with no patient in it, then verify and publish the run."""
    coordinator, hospitals = out / "coordinator", out / task
    hospitals.mkdir()
    spec = Path(shutil.copy(Path(__file__).with_name(f"{task}.toml"), coordinator))
    epsilon = tomllib.loads(spec.read_text())["privacy"]["epsilon"]

    # The operator invites the hospitals, and they send each other their identities.
    for site in sites:
        invite = str(hospitals / f"{site}.invite")
        output_of(coordinator, "enrol", task, "--client", site, "--out", invite)
    identities = (output_of(hospitals, "join", f"{site}.invite", "--identity") for site in sites)
    (hospitals / "peers.txt").write_text("".join(identities))

    limits = [f"--max-epsilon={epsilon}", "--require-secure-aggregation", "--require-own-noise"]
    with ExitStack() as stack:
        serve = [*HUSHFED, "serve", spec.name, "--out", task, "--port", "0"]
        processes = [subprocess.Popen(serve, cwd=coordinator)]
        for site in sites:
            join = ["join", f"{site}.invite", "--data", f"../sites/{site}.csv", "--peers=peers.txt"]
            log = stack.enter_context((hospitals / f"{site}.log").open("w"))
            command = [*HUSHFED, *join, "--yes", *limits]
            processes.append(subprocess.Popen(command, cwd=hospitals, stdout=log, stderr=log))
        for process in processes:
            stack.callback(process.kill)
        while (statuses := {process.poll() for process in processes}) != {0}:
            if statuses - {0, None}:
                sys.exit(f"A process failed. The hospitals' logs are in {hospitals}.")
            time.sleep(0.2)

    receipts = [f"--receipt={hospitals / site}.invite.state/receipt.json" for site in sites]
    print(output_of(coordinator, "verify", task, *receipts), end="")
    print(output_of(coordinator, "publish", task, "--out", str(out / "public" / task)), end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    asked = parser.parse_args()
    if (out := asked.out.absolute()).exists():
        parser.error(f"{out} exists already")
    try:
        sites = split(asked.table, out)
    except HushfedError as error:
        parser.error(str(error))
    (out / "coordinator").mkdir()
    for task in ("statistics", "model"):
        federate(out, sites, task)


if __name__ == "__main__":
    main()
