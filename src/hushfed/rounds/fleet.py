"""The one transport port: a request goes out, and the clients who take it up are heard."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeVar

from torch import Tensor

from hushfed.privacy.sampling import Cohort
from hushfed.secagg.outcome import Outcome
from hushfed.updates.bounding import Tally, Uploads

if TYPE_CHECKING:
    from hushfed.rounds.secure import SecureSum

Done = TypeVar("Done")


@dataclass(frozen=True)
class Train:
    round: int
    params: Tensor
    key: bytes  # Seeds each client's batch order and dropout layers.
    clip: float | None = None  # This round's, where the clip adapts.


@dataclass(frozen=True, kw_only=True)
class Attendance:
    """Exact figures of one round, for the operator alone."""

    completing: int  # The participating clients whose update arrived.
    bytes_up: int
    bytes_down: int
    details: Mapping[str, object] = field(default_factory=dict)  # More for the round's log line.


class Call(Protocol):
    """One round's clients. They are heard once, in one of these ways."""

    @property
    def participating(self) -> Cohort:
        """Those of the invited who are eligible and took the request up, in rising order."""

    def tally(self) -> Tally:
        """The sum of the updates that arrive."""

    def uploads(self) -> Iterator[Uploads]:
        """Each update that arrives, some at a time."""

    def hidden(self, sums: Sequence["SecureSum"]) -> list[Outcome]:
        """Runs secure aggregation for each of these groups of the participating clients."""

    def close(self) -> Attendance:
        """Whatever arrives later counts for nothing."""


class Fleet(Protocol):
    @property
    def roster(self) -> int:
        """How many clients can be invited. They are numbered from 0, and their count may grow."""

    def prepare(self, work: Callable[[], Done]) -> Callable[[], Done]:
        """Does `work` before anything of the next call leaves this process.

        The function that it gives waits for the result.
        """

    def call(self, request: Train, invited: Cohort) -> Call: ...


class Foresight(Protocol):
    """Of a fleet with a fixed roster, and threads that can get one round ready during another."""

    def expect(self, number: int, key: bytes, invited: Cohort) -> None:
        """The call after the present one will be this, if the run goes on. No client learns it."""

    def meanwhile(self, work: Callable[[], Done], long: bool) -> Callable[[], Done]:
        """As `prepare`, for the next call. Work is `long` if most of it frees Python's lock."""


def at_once(work: Callable[[], Done]) -> Callable[[], Done]:
    done = work()
    return lambda: done
