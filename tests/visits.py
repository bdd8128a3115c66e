"""A made-up table whose columns have no range that could be guessed, and a spec for it."""

import numpy as np
import polars as pl

import hushfed

SCHEMA = {
    "source": "public",
    "scale": "private",
    "numeric": ["year", "income", "blood"],
    "categories": {"ward": ["a", "b", "c"]},
}
FEATURES = ["year", "income", "blood", "ward"]


def visits(people=3000, rows=1, seed=0, sites=4):
    rng, count = np.random.default_rng(seed), people * rows
    year, income = rng.integers(1980, 2020, count), rng.lognormal(10.5, 0.7, count)
    blood, ward = rng.normal(0.004, 0.001, count), rng.choice(3, count, p=[0.6, 0.3, 0.1])
    signal = (year - 2000) / 12 + (blood - 0.004) / 0.001 + (ward == 1)
    person = np.repeat(np.arange(people), rows)
    return pl.DataFrame(
        {
            "person": person,
            "site": person % sites,
            "year": year,
            "income": pl.Series(income).scatter(np.flatnonzero(rng.random(count) < 0.2), None),
            "blood": blood,
            "ward": np.array(["a", "b", "c"])[ward],
            "cost": 5e4 + 3e3 * (signal + rng.normal(0, 0.5, count)),
            "stay": np.where(signal + rng.logistic(0, 0.5, count) > 0.3, "yes", "no"),
            "level": np.digitize(signal + rng.normal(0, 0.3, count), [-0.5, 1.0]),
        }
    )


TARGETS = {
    "cost": {"data.task": "regression"},
    "stay": {"data.encoding.classes": ["no", "yes"]},
    "level": {"data.encoding.classes": [0, 1, 2]},
    None: {"data.task": "statistics", "model.kind": None, "data.holdout": 0},
}


def spec_for(folder, table, target, settings=None):
    table.write_csv(path := folder / "visits.csv")
    base = {
        "seed": 1,
        "data": {
            "path": path,
            "client": "person",
            "features": FEATURES,
            "holdout": 0.2,
            "encoding": SCHEMA,
        },
        "model": {"kind": "auto"},
        "privacy": {"epsilon": 2.0, "delta": 1e-5},
        "population": {"size": round(table["person"].n_unique() * (0.8 if target else 1))},
        "run": {"threads": 1},
    }
    return hushfed.load_spec(base, {"data.target": target} | TARGETS[target] | (settings or {}))
