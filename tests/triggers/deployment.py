from triggers import PRIVATE

SERVED = {"purpose": "Test", "authorization": "Made-up data", "population.size": 20}

TRIGGERS = {
    "serve-needs-purpose": SERVED | {"purpose": " "},
    "serve-needs-authorization": SERVED | {"authorization": None},
    "serve-needs-public-size": SERVED | {"population.size": None, "data.path": "rows.csv"},
    "serve-needs-public-encoding": SERVED | {"data.encoding.classes": [0, 1]},
    "serve-needs-small-delta": SERVED | PRIVATE | {"privacy.delta": 0.05},
    "serve-needs-stated-dropout": SERVED
    | PRIVATE
    | {"training.cohort": 10, "training.min_cohort": 1},
    "rehearsal-needs-seed": SERVED,
    "serve-needs-masks": SERVED | {"secure_aggregation.masks": False},
}
FACTS = {code: {"serving": True, "rehearsal": code == "rehearsal-needs-seed"} for code in TRIGGERS}
