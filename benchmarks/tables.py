"""How good private models, statistics and evaluation are on tables, with no edit to a drafted spec.

    python -m benchmarks.tables models FOLDER [--runs 3] [--epsilon 1] [--units N] [--set KEY=VALUE]
    python -m benchmarks.tables growth | statistics [--runs 200] | auc [--runs 30]

FOLDER holds NAME.train.csv and NAME.test.csv for each task, with a column `person`, and tasks.json:
{NAME: {"target": COLUMN, "boosting": SCORE, "linear": SCORE}}. Those are the scores of centralized
models on the test file: R², or 2·AUC − 1. No run has a seed. Times are CPU seconds after imports.
"""

import argparse
import contextlib
import io
import json
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
import torch
from scipy.stats import rankdata

import hushfed
from hushfed import cli
from hushfed.runs.folder import RunFolder
from hushfed.simulation.runner import run_simulation
from hushfed.simulation.setup import set_up

ONE_CORE = ("--set", "run.threads=1")


def command(*words: object) -> dict[str, Any]:
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        status = cli.run([*map(str, words), "--json"])
    if status:
        raise SystemExit(out.getvalue())
    return dict(json.loads(out.getvalue()))


@contextlib.contextmanager
def drafted(table: Path | pl.DataFrame, *flags: object) -> Iterator[Path]:
    with TemporaryDirectory() as name:
        spec, file = Path(name, "spec.toml"), Path(name, "table.csv")
        if isinstance(table, pl.DataFrame):
            table.write_csv(file)
        source = table if isinstance(table, Path) else file
        command("init", source, "--client", "person", *flags, *ONE_CORE, "--out", spec)
        yield spec


def repeated(spec: Path, count: int) -> Iterator[tuple[Path, Any]]:
    """Folders and summaries, on fresh noise. The data is loaded and the noise calibrated once."""
    setup = set_up(hushfed.load_spec(spec), None, None)
    for _ in range(count):
        with TemporaryDirectory() as folder:
            yield Path(folder), run_simulation(setup, RunFolder(Path(folder)), False)[1]


def scored(predicted: pl.DataFrame, truth: pl.Series) -> dict[str, float]:
    """With the bias in deviations, or the log loss over that of the test file's own shares."""
    chances = {
        name.removeprefix("probability_"): predicted[name].to_numpy()
        for name in predicted.columns
        if name.startswith("probability_")
    }
    if not chances:
        y, guess = truth.cast(float).to_numpy(), predicted["prediction"].to_numpy()
        error = guess - y
        return {"score": 1 - np.mean(error**2) / y.var(), "bias": abs(error.mean()) / y.std()}
    score = loss = constant = 0.0
    for label, chance in chances.items():
        if (share := (has := (truth == label).to_numpy()).mean()) > 0:
            auc = (rankdata(chance)[has].mean() - (has.sum() + 1) / 2) / (~has).sum()
            score += share * (2 * auc - 1)
            loss += share * np.log(chance[has]).mean()
            constant += share * np.log(share)
    return {"score": score, "loss": loss / constant}


def models(asked: argparse.Namespace) -> None:
    tasks = json.loads((asked.folder / "tasks.json").read_text())
    shares, rng = [], np.random.default_rng()
    for name in asked.tasks or tasks:
        task, found = tasks[name], defaultdict(list)
        train, test = (asked.folder / f"{name}.{part}.csv" for part in ("train", "test"))
        truth = pl.read_csv(test, infer_schema=False)[task["target"]]
        flags = ["--target", task["target"], "--epsilon", asked.epsilon]
        flags += [f"--set={setting}" for setting in asked.set]
        for _ in range(asked.runs or 3):
            table = train
            if asked.units:
                rows = pl.read_csv(train, infer_schema=False)
                kept = rng.choice(rows["person"].unique(), asked.units, replace=False)
                table = rows.filter(pl.col("person").is_in(kept.tolist()))
            began = time.process_time()
            with drafted(table, *flags) as spec:
                run, out = spec.with_name("run"), spec.with_name("predicted.csv")
                command("simulate", spec, "--out", run)
                command("predict", run, test, "--out", out)
                found["seconds"].append(time.process_time() - began)
                for measure, value in scored(pl.read_csv(out), truth).items():
                    found[measure].append(value)
        each = np.array(found.pop("score")) / max(task["boosting"], task["linear"])
        shares.append(each.mean())
        worst = ", ".join(f"{measure} {max(values):.3g}" for measure, values in found.items())
        print(f"{name:16}{each.mean():7.1%}, worst run {each.min():.1%}; at most {worst}")
    print(f"Median task {np.median(shares):.1%}, worst {min(shares):.1%}")


def patients(count: int, noise_columns: int = 0) -> pl.DataFrame:
    """Five columns on very different scales, and a target with balanced classes."""
    rng = np.random.default_rng(0)
    blood, year = rng.normal(0.045, 0.006, count), rng.integers(1995, 2004, count)
    risk = (blood - 0.045) / 0.006 + (year - 1999) / 4 + rng.logistic(size=count)
    columns = {
        "person": np.arange(count),
        "year": year,
        "income": rng.lognormal(10.5, 1, count),
        "blood": np.where(rng.random(count) < 0.2, np.nan, blood),
        "visits": rng.negative_binomial(0.7, 0.2, count),
        "balance": rng.normal(-300, 20, count),
        "stay": np.where(risk > 0, "yes", "no"),
    }
    columns |= {f"noise_{i}": rng.normal(size=count) for i in range(noise_columns)}
    return pl.DataFrame(columns).fill_nan(None)


def growth(_: argparse.Namespace) -> None:
    """Memory is the peak of Python's and NumPy's allocations, in a second run."""
    for place, (rows, columns) in enumerate([(1_000, 5), (10_000, 5), (100_000, 5), (10_000, 50)]):
        with drafted(patients(rows, columns - 5), "--target", "stay", "--epsilon", 1) as spec:
            began = time.process_time()
            rounds = hushfed.simulate(spec).summary["rounds"]["completed"]
            seconds = time.process_time() - began
            if place:  # The first only warms up.
                tracemalloc.start()
                hushfed.simulate(spec)
                peak = tracemalloc.get_traced_memory()[1] / 1e6
                tracemalloc.stop()
                print(f"{rows:,} × {columns}: {rounds} rounds, {seconds:.1f} s, {peak:.0f} MB")


def statistics(asked: argparse.Namespace) -> None:
    table, found = patients(10_000).drop("stay"), []
    with drafted(table, "--task", "statistics", "--epsilon", 1) as spec:
        for run, _ in repeated(spec, asked.runs or 200):
            found.append(json.loads((run / "statistics.json").read_text())["columns"])
    for name in table.columns[1:]:
        values, runs = table[name].drop_nulls().to_numpy(), [run[name] for run in found]
        missing = table[name].null_count() / len(table)
        exact = {"mean": values.mean(), "deviation": values.std(), "missing": missing}
        exact |= {q: np.quantile(values, float(q), method="inverted_cdf") for q in QUANTILES}
        covered = {}
        for figure, truth in exact.items():
            estimates = [(run | run["quantiles"])[figure] for run in runs]
            covered[figure] = np.mean([e["low"] <= truth <= e["high"] for e in estimates])
        means = pl.DataFrame([run["mean"] for run in runs])
        error = (means["value"] - values.mean()).abs().to_numpy() / values.std()
        width = (means["high"] - means["low"]).to_numpy() / values.std()
        print(
            f"{name:8} mean's error {np.quantile(error, 0.95):.3f} in 95% of runs, at most "
            f"{error.max():.3f}; width at most {width.max():.2f}; coverage",
            *(f"{figure} {share:.1%}" for figure, share in covered.items()),
        )


def auc(asked: argparse.Namespace) -> None:
    """Half of 4,000 units are held out."""
    flags = ("--target", "stay", "--epsilon", 1, "--set=data.holdout=0.5")
    with drafted(patients(4_000), *flags) as spec:
        runs = [summary for _, summary in repeated(spec, asked.runs or 30)]
    pairs = [(run.private_quality["auc"], run.quality["auc"]) for run in runs]
    errors = np.array([abs(found["value"] - exact) for found, exact in pairs])
    covered = sum(found["low"] <= exact <= found["high"] for found, exact in pairs)
    print(
        f"Within 0.03 in {(errors <= 0.03).sum()} of {len(runs)} runs, and within "
        f"{np.quantile(errors, 0.9):.3f} in nine of ten. {covered} intervals cover the exact AUC."
    )


QUANTILES = ("0.1", "0.25", "0.5", "0.75", "0.9")
PARTS = {part.__name__: part for part in (models, growth, statistics, auc)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--tasks", nargs="+", metavar="NAME", help="only these")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--units", type=int, help="draw so many persons for each run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    asked = parser.parse_args(arguments)
    if asked.part == "models" and asked.folder is None:
        parser.error("models needs a FOLDER of tasks")
    torch.set_num_threads(1)
    PARTS[asked.part](asked)


if __name__ == "__main__":
    main()
