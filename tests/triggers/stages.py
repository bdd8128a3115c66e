from triggers import PRIVATE

TREES = {"model.kind": "trees"}
TRIGGERS = {
    "evaluation-needs-held-out-units": PRIVATE | {"privacy.evaluate": True},
    "section-needs-ranges": {"data.encoding.scale": "private", "evaluation.window": 2}
    | {"data.holdout": 0.3, "data.holdout_by": "rows"},
    "trees-and-statistics-take-sums": TREES | {"aggregation.rule": "median"},
    "trees-and-statistics-count-units-once": TREES | {"aggregation.weighting": "examples"},
    "statistics-have-their-rounds": {"data.task": "statistics", "training.rounds": 7},
}
