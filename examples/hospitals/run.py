"""Four hospitals and their coordinator, as five processes on this machine.

    python examples/hospitals/run.py heart_disease_4_hospitals.csv --out hospitals

See README.md beside this file for the table.
"""

import argparse
import shutil
import subprocess
import sys
import time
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--rehearsal", action="store_true", help="repeat `hushfed simulate`")
    asked = parser.parse_args()
    if (out := asked.out).exists():
        parser.error(f"{out} exists already")
    try:
        sites = split(asked.table, out)
    except HushfedError as error:
        parser.error(str(error))
    shutil.copy(Path(__file__).with_name("hospitals.toml"), out)

    def output_of(*arguments: str) -> str:
        done = subprocess.run([*HUSHFED, *arguments], cwd=out, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(done.stdout or done.returncode)
        return done.stdout

    # The operator invites the hospitals, and they send each other their identities.
    for site in sites:
        output_of("enrol", "run", "--client", site, "--out", f"{site}.invite")
    identities = (output_of("join", f"{site}.invite", "--identity") for site in sites)
    (out / "peers.txt").write_text("".join(identities))

    serve = ["serve", "hospitals.toml", "--out", "run", "--port", "0"]
    limits = ["--max-epsilon", "4", "--require-secure-aggregation", "--require-own-noise"]
    if asked.rehearsal:
        serve, limits = [*serve, "--rehearsal"], ["--accept-rehearsal"]
    with ExitStack() as stack:
        processes = [subprocess.Popen([*HUSHFED, *serve], cwd=out)]
        for site in sites:
            join = ["join", f"{site}.invite", "--data", f"sites/{site}.csv", "--peers", "peers.txt"]
            log = stack.enter_context((out / f"{site}.log").open("w"))
            command = [*HUSHFED, *join, "--yes", *limits]
            processes.append(subprocess.Popen(command, cwd=out, stdout=log, stderr=log))
        for process in processes:
            stack.callback(process.kill)
        while (statuses := {process.poll() for process in processes}) != {0}:
            if statuses - {0, None}:
                sys.exit(f"A process failed. The hospitals' logs are in {out}.")
            time.sleep(0.2)

    receipts = [f"--receipt={site}.invite.state/receipt.json" for site in sites]
    print(output_of("verify", "run", *receipts), end="")


if __name__ == "__main__":
    main()
