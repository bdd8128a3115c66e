"""A run between real machines."""

from typing import Annotated

from msgspec import Meta

from hushfed.spec.sections.keys import Section

Seconds = Annotated[float, Meta(ge=0.1, le=1e7, description="0.1 to 1e7 seconds")]


class Deployment(Section, frozen=True, kw_only=True):
    """The timers of [`serve`](deployment.md). A simulation ignores them, and they may change when
    the coordinator is started again.
    """

    round_seconds: Seconds = 600.0
    """The deadline for the clients to fetch the model, train and upload, and again for each phase
    of secure aggregation.
    """
    idle_seconds: Seconds = 30.0
    """A round does not wait for a client that has been silent for this long. One that is training
    is not silent. It is also the deadline for taking up an invitation.
    """
    log_days: Annotated[float, Meta(ge=0, le=36500, description="0 to 36,500 days")] = 30.0
    """How long the coordinator keeps its log of who joined, withdrew or was refused."""
