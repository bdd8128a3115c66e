"""What a user should know about a plan's data that is not wrong enough to refuse."""

from collections.abc import Iterator

from hushfed.coordination.notes import plan_notes
from hushfed.coordination.setup import LocalSetup
from hushfed.simulation.remedy_notes import remedy_notes


def setup_notes(setup: LocalSetup) -> Iterator[str]:
    spec, clients = setup.plan.spec, setup.clients
    yield from setup.dataset.notes
    if skipped := clients.training - (clients.eligible or 0):
        yield (
            f"{skipped:,} of the {clients.training:,} clients are empty or below "
            f"training.min_examples = {spec.training.min_examples}, and never train."
        )
    if spec.population.size not in (None, clients.training):
        yield (
            f"population.size is {spec.population.size:,}, and the data has {clients.training:,} "
            "clients after the holdout. The sampling rate and any fixed divisor follow the former."
        )
    if setup.choice.fell_back:
        yield f"Training runs on the {setup.choice.engine.name} engine: {setup.choice.reason}."
    if spec.privacy is not None:
        yield from _outside_the_guarantee(setup)
    yield from remedy_notes(setup)
    yield from plan_notes(setup.plan, clients.examples)


def _outside_the_guarantee(setup: LocalSetup) -> Iterator[str]:
    spec, encoding = setup.plan.spec, setup.dataset.encoding
    if encoding.is_derived:
        yield (
            "The ranges, categories and classes in [data.encoding] came from the data, and are "
            'outside the guarantee. Review them, then set data.encoding.source = "public".'
        )
    if spec.population.size is None and spec.privacy and spec.privacy.unit != "example":
        yield (
            "The population's size was counted in the data, and is outside the guarantee. "
            "State it as population.size."
        )
    if spec.data.partition is not None:
        repeats = ", and a row may be in several" if spec.data.partition.repeat else ""
        yield f"The clients are made up{repeats}. The guarantee is for a client, not for a person."
