"""The plan as a client is shown it, and pins it."""

from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hushfed.coordination.setup import Setup
from hushfed.learning.layout import Layout
from hushfed.privacy.claim import Claim
from hushfed.rounds.plan import Plan
from hushfed.runs.folder import FORMAT, digest
from hushfed.runs.ledger import RunFormat
from hushfed.spec.facts import Facts
from hushfed.spec.kinds import entries_of, options, under
from hushfed.spec.loading import as_raw
from hushfed.spec.schema import Population, Run, Spec
from hushfed.spec.sections.keys import File, Seed

OWN_COPY = "own-copy.py"


class Terms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """It holds no ε: a client works that out."""

    format: int = FORMAT
    run_format: RunFormat = 1  # The terms of a run that began in format 1 lack it.
    spec: Spec
    claim: Claim | None
    noise_seed: Seed | None  # A warm start's differs from the spec's seed.
    layout: str
    code: dict[str, str]  # For each role, the hash of the file that the client must have.
    start: str | None  # The hash of the model that the run starts from.

    @property
    def is_rehearsal(self) -> bool:
        return self.spec.seed is not None

    @property
    def facts(self) -> Facts:
        """The coordinator's test data is no concern of a client's."""
        old = self.run_format == 1
        return Facts(serving=True, rehearsal=self.is_rehearsal, tested=True, resumes_format_1=old)


def terms_of(setup: Setup, plan: Plan) -> Terms:
    start = setup.start
    return Terms(
        run_format=2,
        spec=portable(setup.plan.spec),
        claim=plan.claim,
        noise_seed=plan.spec.seed,
        layout=layout_hash(setup.learner.layout),
        code={role: digest(code.source) for role, code in setup.code.items()},
        start=digest(start.model) if start else None,
    )


def layout_hash(layout: Layout) -> str:
    return digest(repr((layout.names, layout.shapes, layout.dtype)).encode())


def portable(spec: Spec) -> Spec:
    """Without any file's name, and without what concerns only the coordinator or a simulation."""
    population = Population(size=spec.population.size, dropout=spec.population.dropout)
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
