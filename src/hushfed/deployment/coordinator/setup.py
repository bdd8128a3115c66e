"""What a coordinator makes of a spec, without any client's data."""

from collections.abc import Iterator
from dataclasses import replace as replace_field
from pathlib import Path

from msgspec.structs import replace

from hushfed.coordination.client_view import portable
from hushfed.coordination.notes import plan_notes
from hushfed.coordination.setup import Setup, in_own_units, resolved, set_up_model
from hushfed.data.default_unit import with_unit
from hushfed.data.schema import form_of, load_public_test
from hushfed.rounds.plan import Plan
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import began_in_format_1
from hushfed.runs.lineage import start_of
from hushfed.spec.deployment_rules import DEPLOYMENT_RULES
from hushfed.spec.facts import Facts
from hushfed.spec.rules import SOURCE_RULES, refuse_before_loading
from hushfed.spec.schema import Spec


def set_up_coordinator(given: Spec, folder: RunFolder, rehearsal: bool) -> Setup:
    """Its spec is the one that really runs, and is stored: a seed stays only in a rehearsal."""
    spec = given if rehearsal else replace(given, seed=None)
    tested = bool(spec.data.test_path and Path(spec.data.test_path).exists())
    format_1 = began_in_format_1(folder)
    facts = Facts(serving=True, rehearsal=rehearsal, tested=tested, resumes_format_1=format_1)
    refuse_before_loading(spec, facts, (*SOURCE_RULES, *DEPLOYMENT_RULES))
    spec = in_own_units(with_unit(spec, format_1=format_1), folder)
    start, form = start_of(spec, folder), form_of(spec)
    spec = resolved(spec, form.options, live_model=False)
    setup, notes, test = set_up_model(spec, form.sample(), facts, start=start), list[str](), None
    if tested:
        test = load_public_test(spec, notes)
    elif spec.data.test_path:
        notes.append(f"{spec.data.test_path} does not exist, so no quality is measured on it.")
    notes += [*_unlike_a_simulation(given, setup.plan), *plan_notes(setup.plan)]
    return replace_field(setup, public_test=test, notes=tuple(notes))


def _unlike_a_simulation(given: Spec, plan: Plan) -> Iterator[str]:
    spec, claim = plan.spec, plan.claim
    if given.seed is not None and spec.seed is None:
        yield "seed is ignored: cohorts and noise come from the operating system."
    if spec.data.partition:
        yield "[data.partition] is ignored: each client brings its own rows."
    if portable(spec).population != spec.population:
        yield "Of [population], only size, units and dropout bear on a real run."
    if spec.run.backend != "local":
        yield "run.backend is ignored: each client trains on its own machine."
    if spec.run.device != "cpu":
        yield "run.device is ignored: real clients and their coordinator work on the processor."
    if spec.data.holdout and spec.data.holdout_by == "clients":
        yield (
            "The clients that data.holdout sets aside never train, and population.size does not "
            "count them. They score nothing either: to measure quality, give data.test_path, or "
            '[evaluation] with data.holdout_by = "rows".'
        )
    if claim and claim.abort_probability:
        yield (
            "The amplified ε allows for aborts at the stated population.size and "
            "population.dropout. If fewer clients answer, only the ε for known cohorts holds."
        )
