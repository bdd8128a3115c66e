"""Remedies for slow links, unlike clients and hostile ones."""

from hushfed.spec.sections.keys import (
    Section,
)


class Compression(Section, frozen=True, kw_only=True):
    """Clients send smaller updates."""


class Personalisation(Section, frozen=True, kw_only=True):
    """Each client adapts the shared model to its own rows."""


class Hostile(Section, frozen=True, kw_only=True):
    """Some simulated clients try to spoil the model."""


class Gossip(Section, frozen=True, kw_only=True):
    """Clients average with their neighbours, without a coordinator."""
