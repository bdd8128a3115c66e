"""What one noised release costs, as plain data. The ledger stores these; accountants price them.

`multiplier` is the deviation of the noise on the sum, divided by the clip.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Protocol

from msgspec import Meta, Struct

Adjacency = Literal["add-remove", "replace-one", "zero-out"]
Multiplier = Annotated[float, Meta(gt=0, le=1e9)]
Rate = Annotated[float, Meta(gt=0, le=1)]
Size = Annotated[int, Meta(ge=1)]
LEAST_SKELLAM_STEPS = 256


class _Event(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A tag names one meaning for ever. A new mechanism, or a changed one, gets a new tag."""


class PoissonGaussian(_Event, frozen=True, kw_only=True, tag="poisson-gaussian/add-remove/1"):
    """Each client is invited independently. Adding or removing one moves the sum by one clip."""

    sampling: ClassVar[str] = "poisson"
    adjacency: ClassVar[Adjacency] = "add-remove"
    sensitivity: ClassVar[int] = 1

    rate: Rate
    multiplier: Multiplier


class FixedGaussian(_Event, frozen=True, kw_only=True, tag="fixed-gaussian/replace-one/1"):
    """A cohort of exact size. Replacing one client can move the sum by two clips."""

    sampling: ClassVar[str] = "fixed"
    adjacency: ClassVar[Adjacency] = "replace-one"
    sensitivity: ClassVar[int] = 2

    population: Size
    cohort: Size
    multiplier: Multiplier

    @property
    def rate(self) -> float:
        return self.cohort / self.population


class UnsampledGaussian(_Event, frozen=True, kw_only=True, tag="unsampled-gaussian/zero-out/1"):
    """Every client is invited. Setting one client's update to zero moves the sum by one clip."""

    sampling: ClassVar[str] = "all"
    adjacency: ClassVar[Adjacency] = "zero-out"
    sensitivity: ClassVar[int] = 1
    rate: ClassVar[float] = 1.0

    multiplier: Multiplier


class _Unamplified(_Event, frozen=True, kw_only=True):
    """How clients are invited is on record, and earns nothing."""

    sampling: Literal["poisson", "fixed", "all", "check-in"]
    rate: Rate
    multiplier: Multiplier


class CheckInGaussian(_Unamplified, frozen=True, kw_only=True, tag="check-in-gaussian/zero-out/1"):
    """The first units to turn up. Setting one's answer to zero moves the sum by one clip."""

    adjacency: ClassVar[Adjacency] = "zero-out"
    sensitivity: ClassVar[int] = 1


class LocalGaussian(_Unamplified, frozen=True, kw_only=True, tag="local-gaussian/replace-one/1"):
    """Each client noises its own update. Any two clipped updates are within two clips."""

    adjacency: ClassVar[Adjacency] = "replace-one"
    sensitivity: ClassVar[int] = 2


class BltGaussian(_Unamplified, frozen=True, kw_only=True, tag="blt-gaussian/zero-out/1"):
    """One round of correlated noise. A client's rounds are at least `separation` apart."""

    adjacency: ClassVar[Adjacency] = "zero-out"
    sensitivity: ClassVar[int] = 1

    separation: Size


class ExampleGaussian(_Unamplified, frozen=True, kw_only=True, tag="dp-sgd/zero-out/1"):
    """An invited client takes `steps` of DP-SGD, each on a secret Poisson sample of its rows.

    It divides by its own number of rows, so a row cannot be removed, only set to zero.
    """

    adjacency: ClassVar[Adjacency] = "zero-out"
    sensitivity: ClassVar[int] = 1

    batch_rate: Rate
    steps: Size


class StoredExampleGaussian(ExampleGaussian, frozen=True, kw_only=True, tag="dp-sgd/add-remove/1"):
    """The same in format 1, whose tag names the wrong adjacency. Its rate came from the data."""


class SkellamSum(_Unamplified, frozen=True, kw_only=True, tag="skellam-sum/zero-out/1"):
    """A secure sum of integer updates, to which the honest clients add Skellam noise.

    Its deviation is `multiplier` times the longest rounded update, which is at least
    LEAST_SKELLAM_STEPS long. A longer one only costs less, so the model's size is no term.
    """

    adjacency: ClassVar[Adjacency] = "zero-out"
    sensitivity: ClassVar[int] = 1


Event = (
    PoissonGaussian
    | FixedGaussian
    | UnsampledGaussian
    | CheckInGaussian
    | LocalGaussian
    | BltGaussian
    | ExampleGaussian
    | StoredExampleGaussian
    | SkellamSum
)


@dataclass(frozen=True)
class Receipt:
    """For a charge. Nothing that follows from its round may get out before `wait` has returned."""

    event: Event | None
    wait: Callable[[], object] = lambda: None


class Budget(Protocol):
    def charge(self, round_number: int, event: Event | None) -> Receipt: ...
