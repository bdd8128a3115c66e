"""Simulated check-ins: which units take the places of a round."""

from dataclasses import dataclass

import numpy as np

from hushfed.data.clients import Indices
from hushfed.privacy.sampling import Turns
from hushfed.randomness import Randomness, client_words
from hushfed.runs.checkpoint import Arrays
from hushfed.spec.schema import Spec


@dataclass
class Arrivals:
    """The order follows from the round and each unit's number, never from its rows."""

    spec: Spec
    joined: Indices
    last_round: Indices

    @staticmethod
    def of(spec: Spec, units: int) -> "Arrivals":
        return Arrivals(spec, np.zeros(units, np.int64), np.zeros(units, np.int64))

    def places(self, number: int) -> Indices:
        """The first who may, in rising order. It counts their turn."""
        allowed = np.flatnonzero(Turns.of(self.spec).allow(self.joined, self.last_round, number))
        order = np.argsort(
            client_words(Randomness(self.spec.seed).key("arrivals", number), allowed)
        )
        taken = np.sort(allowed[order[: self.spec.training.cohort]])
        self.joined[taken] += 1
        self.last_round[taken] = number
        return taken

    def kept(self) -> Arrays:
        return {"joined": self.joined.copy(), "last_round": self.last_round.copy()}

    def restore(self, kept: Arrays) -> None:
        if "joined" in kept:
            self.joined, self.last_round = kept["joined"].copy(), kept["last_round"].copy()
