"""Secure aggregation's terms, and what they let a run say."""

from collections.abc import Iterator

from msgspec import Struct

from hushfed.spec.schema import Spec


class Hiding(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_dropout: float
    max_corrupt: float
    signed: bool
    masks: bool  # False where a simulation skipped them.

    @staticmethod
    def of(spec: Spec) -> "Hiding | None":
        if (options := spec.secure_aggregation) is None:
            return None
        return Hiding(**{key: getattr(options, key) for key in Hiding.__struct_fields__})

    @property
    def assumption(self) -> str:
        share = f"at most {100 * self.max_corrupt:g}% of"
        if self.signed:
            return f"{share} the clients side with it, and their identities are genuine"
        return f"it follows the protocol, and {share} a round's clients side with it"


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
            f"threshold of {self.threshold:,}, which withstands {self.corrupt:,} colluding and "
            f"{self.dropouts:,} dropping out."
        )
        yield "It gives no ε by itself, and the coordinator cannot check that a client clipped."
