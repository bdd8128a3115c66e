"""Hashes of what a resumed search may not change. They stay the same from release to release."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import fields, replace

from hushfed.runs.folder import digest
from hushfed.spec.schema import Run
from hushfed.studies.journal import FOLDS
from hushfed.studies.planning import Search

# Format 1 hashes these keys at their defaults too. Any other counts only once it is set, so that
# a new key changes no stored hash. Never add to this table.
ALWAYS_HASHED = {
    "Spec": "format name purpose authorization seed data model training server aggregation "
    "schedule controller privacy population run",
    "Data": "path test_path holdout holdout_by task client target features segment person account "
    "time time_format decimal missing encoding partition",
    "Encoding": "source classes target_range optional ranges categories",
    "Partition": "scheme examples shards alpha repeat",
    "Model": "kind hidden factory init loss",
    "Training": "rounds sampling cohort min_cohort min_examples max_participations local_epochs "
    "batch_size optimizer lr momentum",
    "Server": "optimizer lr schedule momentum beta2 tau",
    "Aggregation": "rule weighting cap clip initial_clip clip_quantile",
    "Schedule": "cohort noise",
    "Privacy": "epsilon noise_multiplier amplification trust unit noise min_separation ledger",
    "Population": "size dropout",
    "Run": "engine threads device backend address evaluate_every",
    "Claim": "budget amplification max_participations min_cohort abort_probability unit trust "
    "phases filter inherited",
}


def identity_of(search: Search) -> dict[str, str]:
    """The data is compared by its content, so it may move."""
    spec = search.spec
    data = replace(spec.data, path=None, test_path=None)
    population = replace(spec.population, dropout=spec.population.expected_dropout)
    parts = {
        "--grid": search.grid,
        "--folds": search.folds.count,
        "the spec": replace(spec, run=Run(), data=data, population=population),
        "the data": search.folds.whole.clients.fingerprint(),
        "a file that [model] names": [trial.terms for trial in search.trials],
    }
    if not search.folds.format_1:
        parts[FOLDS] = search.folds.fold_of.tobytes()
    return {name: digest(msgspec.json.encode(_hashed(part))) for name, part in parts.items()}


def _hashed(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_hashed(item) for item in value]
    if not isinstance(value, Struct):
        return value
    plain, always = msgspec.to_builtins(value), ALWAYS_HASHED.get(type(value).__name__, "").split()
    for field in fields(value):
        own = getattr(value, field.name)
        if field.name in always or own != field.default:
            plain[field.name] = _hashed(own)
        else:
            del plain[field.name]
    return plain
