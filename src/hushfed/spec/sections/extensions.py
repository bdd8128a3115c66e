"""Compression, personalisation, hostile clients and gossip."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfed.spec.sections.keys import Count, Flag, Section


class Compression(Section, frozen=True, kw_only=True):
    """Clients send [smaller updates](guides/remedies.md#compression). Set `bits`, `top_k` or
    both.
    """

    bits: Annotated[int, Meta(ge=1, le=16, description="a whole number from 1 to 16")] | None = None
    """Each value that is sent is rounded at random, without bias, to this many bits."""
    top_k: Annotated[float, Meta(gt=0, le=0.5, description="a share above 0, up to 0.5")] | None = (
        None
    )
    """Only this share of the values is sent: those of the largest magnitude."""
    error_feedback: Flag = True
    """For `top_k`: a client keeps what it left out, and adds it to its next update."""


class Personalisation(Section, frozen=True, kw_only=True):
    """Each client [adapts the shared model](guides/remedies.md#personalisation) to its own rows."""

    layers: Annotated[
        tuple[str | Annotated[int, Meta(lt=0)], ...],
        Meta(description='a list of layers, such as ["head"], or [-1] for the last'),
    ] = ()
    """Layers that stay on the client, by their name in the module or counted from its end."""
    epochs: Annotated[int, Meta(ge=0, description="a whole number of at least 0")] = 1
    """Passes of fine-tuning over a client's rows, after the last round."""
    lr: Annotated[float, Meta(ge=0, le=1e30, description="a number from 0 to 1e30")] | None = None
    """The learning rate of fine-tuning.

    Default: `training.lr`
    """
    alone_epochs: Count | None = None
    """Passes for the model that each simulated client trains alone, to compare with.

    Default: as many as the mean client made in the run, and at least 10
    """


class Hostile(Section, frozen=True, kw_only=True):
    """Some simulated clients [try to spoil the model](guides/remedies.md#hostile-clients)."""

    share: Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")] = 0.2
    """The share of the clients that is hostile, the same ones in every round."""
    attack: Literal["huge", "flipped_sign", "flipped_labels", "non_finite"] = "huge"
    """What hostile clients do: `"huge"`, `"flipped_sign"`, `"flipped_labels"` or `"non_finite"`."""
    scale: (
        Annotated[float, Meta(gt=0, le=1e30, description="a number above 0, up to 1e30")] | None
    ) = None
    """What a hostile update is multiplied by.

    Default: 100 for `"huge"`, and else 1
    """


class Gossip(Section, frozen=True, kw_only=True):
    """Simulated clients [average with their neighbours](guides/remedies.md#gossip), with no
    coordinator.
    """

    graph: Literal["ring", "random", "complete"] = "ring"
    """Who is whose neighbour: `"ring"`, `"random"` or `"complete"`."""
    neighbours: Annotated[
        int, Meta(ge=2, le=64, multiple_of=2, description="an even number from 2 to 64")
    ] = 4
    """For `"random"`: the most neighbours that a client has."""
