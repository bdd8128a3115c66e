"""Secure aggregation's terms, and what they let a run say."""

import math
from collections.abc import Iterator

from msgspec import Struct

from hushfed.spec.schema import Spec


class Hiding(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_dropout: float
    max_corrupt: float
    signed: bool
    masks: bool  # False where a simulation skipped them.
    # Runs of format 1 store no such field. In them, a share of less than one client was none.
    rounds_down: bool = True

    @staticmethod
    def of(spec: Spec, rounds_down: bool = False) -> "Hiding | None":
        if (options := spec.secure_aggregation) is None:
            return None
        return Hiding(
            max_dropout=options.max_dropout,
            max_corrupt=options.max_corrupt,
            signed=options.signed,
            masks=options.masks,
            rounds_down=rounds_down,
        )

    @property
    def collusion(self) -> str:
        """Who may side with the coordinator, in a group of any size."""
        if not self.max_corrupt:
            return "no client"
        clients = "the clients" if self.signed else "a round's clients"
        share = f"at most {100 * self.max_corrupt:g}% of {clients}"
        for_one = math.ceil(1 / max(self.max_corrupt, 1e-12) - 1e-9)
        few = "none" if self.rounds_down else "one, or none where a sum may hold only two"
        return f"{share} (of fewer than {for_one:,} that is {few})"

    @property
    def assumption(self) -> str:
        helped = f"is helped by {self.collusion}"
        if self.signed:
            return f"it {helped}, and the clients' identities are genuine"
        return f"it follows the protocol, and {helped}"


class SecureFigures(Hiding, frozen=True, kw_only=True):
    """For a group of the planned size. Another size gets its own neighbours and threshold."""

    clients: int
    neighbours: int
    threshold: int
    corrupt: int
    dropouts: int
    bits: int | None
    step: float | None  # Each value is rounded to a multiple of this, at the first round's clip.
    client_bytes_up: int | None
    client_bytes_down: int | None  # Beside the model.

    @property
    def collusion(self) -> str:
        return super().collusion if self.corrupt else "no client"

    @property
    def withstood(self) -> str:
        colluding, dropping = (f"{n:,}" if n else "none" for n in (self.corrupt, self.dropouts))
        return f"{colluding} colluding and {dropping} dropping out"

    def sentences(self) -> Iterator[str]:
        if self.masks:
            yield f"The coordinator sees sums and no single update, as long as {self.assumption}."
            yield (
                "It may still single a client out, by comparing sums or by the model that it "
                "sends. Only noise that the clients add limits that."
            )
        else:
            yield (
                "The masks are skipped, so no update is hidden. Sums, aborts and bytes are those "
                "of the real protocol."
            )
        yield (
            f"In a group of {self.clients:,}, each client has {self.neighbours:,} neighbours and a "
            f"threshold of {self.threshold:,}, which withstands {self.withstood}."
        )
        yield "It gives no ε by itself, and the coordinator cannot check that a client clipped."
