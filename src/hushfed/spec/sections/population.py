"""The clients as a whole."""

from typing import Annotated

from msgspec import Meta

from hushfed.spec.sections.keys import (
    Count,
    Section,
)


class Population(Section, frozen=True, kw_only=True):
    size: Count | None = None
    """The public number of clients, after the holdout. With it, `plan` needs no data. A counted
    size is outside the guarantee.

    Default: counted in the data
    """
    dropout: Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")] = 0.0
    """The chance that an invited client's update never arrives. It does not lower ε."""
