"""Writes `plans`, and the ledgers that its runs name. Run it beside a copy of rows.csv."""

import shutil
from pathlib import Path

import make_claims
from make_claims import train

from hushfed.cli import run

OUT = make_claims.OUT = Path("plans")
STATED = {"privacy.epsilon": None, "privacy.noise_multiplier": 5.0}


def ledger(name, cap):
    run(["budget", "create", str(OUT / f"{name}.sqlite"), "--epsilon", cap, "--delta", "1e-5"])
    return {"privacy.ledger": OUT / f"{name}.sqlite"}


if __name__ == "__main__":
    train("stopped", STATED | ledger("stopped", "8"), stop=2)
    killed = STATED | ledger("killed", "8")
    train("killed", killed, stop=2, kill=True)
    capped = ledger("capped", "0.6")
    train("capped", capped)
    train("capped", capped | {"run.threads": 1}, resume=True)
    controller = {"training.cohort": 10, "controller.max_cohort": 20}
    train("controller", controller, stop=2)
    train("controller", controller | {"training.rounds": 2}, resume=True)
    train(
        "aborts",
        STATED | ledger("aborts", "12") | {"training.cohort": 30, "training.min_cohort": 2},
    )
    shutil.rmtree(OUT / "aborts")
    for report in OUT.glob("*/report.html"):
        report.unlink()
