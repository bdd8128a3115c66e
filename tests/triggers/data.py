from triggers import EXAMPLE, PARTITION, REPEAT

WINDOW = {"data.window.length": 3, "data.time": "time"}
TRIGGERS = {
    "one-test-set": {"data.test_path": "test.csv", "data.holdout": 0.1},
    "holdout-needs-time": {"data.holdout": 0.1, "data.holdout_by": "time"},
    "clients-or-partition": PARTITION | {"data.client": "id"},
    "repeat-leaks-holdout": REPEAT | {"data.partition.examples": 2, "data.holdout": 0.1},
    "dirichlet-has-no-size": PARTITION
    | {"data.partition.scheme": "dirichlet", "data.partition.examples": 2},
    "repeat-needs-size": REPEAT,
    "window-needs-time": {"data.window.length": 3},
    "window-needs-real-clients": WINDOW | PARTITION,
    "window-needs-ranges": WINDOW | {"data.encoding.scale": "private"},
    "forecast-needs-horizon": {"model.kind": "forecast"},
    "forecast-is-of-amounts": WINDOW | {"data.window.horizon": 2, "data.task": "classification"},
    "period-fits-the-window": WINDOW | {"data.window.horizon": 2, "data.window.period": 4},
    "numeric-needs-scale": {"data.encoding.numeric": ["0"]},
    "statistics-has-no-target": {"data.task": "statistics", "data.target": "y"},
    "example-windows-overlap": WINDOW | EXAMPLE,
    "persons-at-a-site-are-whole": EXAMPLE
    | {"privacy.unit": "person-at-site", "data.holdout": 0.3}
    | {"data.holdout_by": "time", "data.time": "time"},
    "example-held-out-by-time": EXAMPLE
    | {"data.holdout": 0.3, "data.holdout_by": "time", "data.time": "time"},
}
