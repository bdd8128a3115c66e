"""The part of a spec that concerns a client, and what a client must be able to do for it."""

from collections.abc import Iterator
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hushfed.rounds.plan import Plan
from hushfed.spec.kinds import entries_of, options, under
from hushfed.spec.loading import as_raw
from hushfed.spec.schema import Population, Run, Server, Spec
from hushfed.spec.sections.keys import File

OWN_COPY = "own-copy.py"
# The spec's keys that the terms state, or that change nothing on a client. Any other key that a
# run sets is listed in `requires`, so a client never misses one that was added later.
STATED = {
    "": "name purpose authorization seed scaling population run server",
    "data": "holdout holdout_by task client target features segment time time_format decimal "
    "charset sheet missing totals encoding window arrays",
    "model": "kind hidden loss",
    "training": "rounds sampling cohort min_cohort min_examples max_participations local_epochs "
    "batch_size optimizer lr schedule warmup_rounds weight_decay momentum proximal",
    "aggregation": "rule trim weighting cap clip initial_clip clip_quantile",
    "privacy": "epsilon delta noise_multiplier amplification trust unit noise min_separation "
    "evaluate",
    "secure_aggregation": "protocol max_dropout max_corrupt bits",
}


def needed(spec: Spec) -> Spec:
    """Without what only the coordinator acts on. A user's algorithm may read [server]."""
    spec = portable(spec).for_clients
    server = spec.server if spec.training.algorithm else Server()
    return replace(spec, server=server, early_stopping=None, tuned_on_data=False)


def portable(spec: Spec) -> Spec:
    """Without any file's name, and without what concerns only the coordinator or a simulation."""
    given = spec.population
    population = Population(size=given.size, units=given.units, dropout=given.dropout)
    spec = replace(spec, population=population, deployment=None, run=Run(engine=spec.run.engine))
    return msgspec.convert(_without_files(as_raw(spec), Spec), Spec)


def _without_files(value: Any, kind: Any) -> Any:
    if isinstance(value, dict):
        kinds = {key: under(kind, key) for key in value}
        kept = (key for key in value if File not in options(kinds[key]))
        return {key: _without_files(value[key], kinds[key]) for key in kept}
    if isinstance(value, list):
        return [_without_files(entry, entries_of(kind, list)) for entry in value]
    patterns = (getattr(meta, "pattern", "") for one in options(kind) for meta in get_args(one))
    if isinstance(value, str) and ":" in value and any(r"\.py:" in (p or "") for p in patterns):
        return f"{OWN_COPY}:{value.rpartition(':')[2]}"
    return value


def requirements(plan: Plan) -> Iterator[str]:
    """What a client must be able to do beyond what the terms state."""
    spec = plan.spec
    if not spec.checks_in:
        yield "sampled-rounds"
    if spec.secure_aggregation and not spec.uses_helper:
        yield "secagg+"
    if spec.secure_aggregation and spec.secure_aggregation.bits == 16:
        yield "rotated-words"
    if spec.privacy and spec.privacy.is_within_clients:
        yield "dp-sgd"
    if plan.claim and plan.claim.inherited:
        yield "inherited-epsilon"
    for name, value in without_defaults(spec).items():
        if name in STATED:
            yield from (f"{name}.{key}" for key in value if key not in STATED[name].split())
        elif name not in STATED[""].split():
            yield name


def without_defaults(value: Any) -> Any:
    """As plain data. A key that a later release adds is then sent only by a run that sets it."""
    if isinstance(value, dict):
        return {key: without_defaults(inner) for key, inner in value.items()}
    if isinstance(value, tuple):
        return list(map(without_defaults, value))
    if not isinstance(value, Struct):
        return value
    config = value.__struct_config__
    kept: dict[str, Any] = {config.tag_field: config.tag} if config.tag_field else {}
    for field in msgspec.structs.fields(value):
        made = field.default_factory
        default = field.default if made is msgspec.NODEFAULT else made()
        if (inner := getattr(value, field.name)) != default:
            kept[field.encode_name] = without_defaults(inner)
    return kept
