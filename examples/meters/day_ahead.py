"""Scores a run's forecasts from each midnight on new homes, beside two rules that need no model.

python day_ahead.py RUN swiss_homes_hourly.test.parquet
"""

import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import polars as pl

DAYS = 7
DAY = pl.col("timestamp").dt.date()


def errors(run: str, readings: pl.DataFrame) -> dict[str, float]:
    """Each one's absolute error over the absolute load."""
    earlier = [pl.col("kwh").shift(24 * day).over("household") for day in range(1, DAYS + 1)]
    days = (
        readings.sort("household", "timestamp")
        .with_columns(yesterday=earlier[0], median=pl.concat_list(earlier).list.median())
        .filter(earlier[-1].is_not_null())
    )
    # Each day of each home becomes a client, whose last reading is the one before that midnight.
    weeks = pl.concat(
        readings.with_columns(day=DAY + timedelta(days=ahead)) for ahead in range(1, DAYS + 1)
    ).join(days.select("household", day=DAY).unique(), ["household", "day"])
    name = pl.format("{} on {}", "household", "day")
    with tempfile.TemporaryDirectory() as folder:
        past, out = Path(folder, "past.parquet"), Path(folder, "next.parquet")
        weeks.with_columns(household=name).write_parquet(past)
        subprocess.run(
            [sys.executable, "-m", "hushfed", "predict", run, past, "--out", out], check=True
        )
        forecasts = pl.read_parquet(out)
    days = days.with_columns(day=DAY).with_columns(household=name)
    days = days.join(forecasts, ["household", "timestamp"], validate="1:1")
    load = days["kwh"].abs().sum()
    rules = ("yesterday", "median", "prediction")
    return {rule: (days[rule] - days["kwh"]).abs().sum() / load for rule in rules}


if __name__ == "__main__":
    for rule, error in errors(sys.argv[1], pl.read_parquet(sys.argv[2])).items():
        print(f"{rule:<12}{error:.4f}")
