"""A run between real machines."""

from hushfed.spec.sections.keys import (
    Section,
)


class Deployment(Section, frozen=True, kw_only=True):
    """A run between real machines."""
