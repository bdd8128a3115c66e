"""How much signal a table's population and budget allow.

The *power* is one over the noise on a mean of values of size one, if the whole budget went on it.
"""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from hushfed.privacy.accounting import gaussian_mu
from hushfed.privacy.statement import rounded_up
from hushfed.spec.privacy_rules import is_amplified
from hushfed.spec.schema import Spec
from hushfed.spec.stages import allows_evaluation

LOCATING_POWER = 25  # Below this, the noise hides where a numeric target lies.
LEAST_POWER = 60  # Below this, `auto` fits the constant alone.
SOUND_POWER = 150  # Below this, a model is mostly noise.
LEAST_EVALUATION_POWER = 40  # Below this, the noise drowns every measure.
NOMINAL_ROUNDS = 60
UNNOISED_MU = 3.0  # Without noise, the sample's own error is what limits a model.
SLACK = 1.5  # A unit may join this many times its share of check-in rounds, as others never wake.
MOST_SITES = 100  # So few clients may well be hospitals, and not people.


def power_of(spec: Spec, population: float) -> float:
    """Of a run over so many clients."""
    training, privacy = spec.training, spec.privacy
    cohort = min(training.cohort or population, population)
    cohort = population if training.sampling == "all" else cohort
    if privacy is None:
        return UNNOISED_MU * min(population, cohort * NOMINAL_ROUNDS) * units_each(spec, population)
    central = privacy.trust == "central" and not privacy.is_within_clients
    if privacy.noise_multiplier:
        mu, clients = math.sqrt(NOMINAL_ROUNDS) / privacy.noise_multiplier, cohort
    else:
        mu = gaussian_mu(privacy.epsilon or 1.0, privacy.delta)
        clients = population if is_amplified(spec) else cohort
        if training.max_participations or (spec.checks_in and spec.reads_cells):
            # A limit near each unit's share is taken as given, so that no setting follows it.
            mu *= math.sqrt(np.clip(population / clients / SLACK, 1, NOMINAL_ROUNDS))
        mu /= 2 if central and training.sampling == "fixed" else 1
    clients *= 1 if spec.checks_in else max(1 - spec.population.expected_dropout, 0.01)
    if privacy.is_within_clients:  # Each client adds the whole noise.
        return mu * math.sqrt(clients) * units_each(spec, population)
    return mu * (math.sqrt(clients) / 2 if privacy.trust == "local" else clients)


def units_each(spec: Spec, population: float) -> float:
    """The persons or examples at the mean client, as far as they are public."""
    return max((spec.population.units or 0) / population, spec.training.min_examples)


def evaluation_power(spec: Spec, population: float) -> float:
    share = spec.data.holdout / (1 - spec.data.holdout) / (2 if spec.checks_in else 1)
    if spec.privacy and spec.privacy.is_within_clients:
        return power_of(spec, population) * share
    everyone = replace(spec.training, sampling="all", max_participations=None)
    held = (
        spec if spec.privacy and spec.privacy.noise_multiplier else replace(spec, training=everyone)
    )
    return power_of(held, population) * share ** (0.5 if _is_local(spec) else 1)


def too_few_units(spec: Spec, population: int) -> Iterator[str]:
    """What a private table's population is too small for, with the ways out."""
    if not (spec.privacy and spec.reads_cells):
        return
    if (power := power_of(spec, population)) < SOUND_POWER:
        yield _too_few_to_train(spec, population, power)
        return
    could = spec.privacy.evaluate is None and allows_evaluation(spec) and spec.model.scales_target
    if could and evaluation_power(spec, population) < LEAST_EVALUATION_POWER:
        yield (
            "Too few units are held out to score the model privately, so a published copy will "
            "show no quality. Raise data.holdout, or set privacy.evaluate = true for very rough "
            "figures."
        )


def _too_few_to_train(spec: Spec, population: int, power: float) -> str:
    assert spec.privacy
    privacy, short = spec.privacy, SOUND_POWER / power
    budget = f"ε = {privacy.epsilon:g}" if privacy.epsilon else "this noise"
    result = "the noise will drown much of the result"
    if spec.boosts_trees and power < LEAST_POWER:
        result = "the model will be no better than a constant guess"
    if spec.data.task == "regression" and power < LOCATING_POWER:
        result += ", and even the target's scale may be far off"
    local = privacy.trust == "local" and not privacy.is_within_clients
    inside = " (population.units)" if privacy.is_within_clients else ""
    ways = [
        f"Gather {rounded_up(short**2 if local else short, 2)} times as many units{inside}",
        "raise privacy.epsilon" if privacy.epsilon else "lower privacy.noise_multiplier",
        *(['set privacy.trust = "distributed"'] if local else []),
        *(["invite more to each round"] if spec.training.sampling != "all" else []),
    ]
    note = f"The population is too small for {budget}: {result}. {', or '.join(ways)}."
    if population <= MOST_SITES and (privacy.unit or "client") == "client":
        note += (
            " If each client is a site that holds many people, protect each of them instead: run "
            "`hushfed init` with --person, or with --set privacy.unit=example if each has one row."
        )
    return note


def _is_local(spec: Spec) -> bool:
    return spec.privacy is not None and spec.privacy.trust == "local"
