"""The clients as a whole, and their devices."""

from typing import Annotated, Literal

from msgspec import Meta

from hushfed.spec.sections.keys import Count, File, Section

EVERYONE = "all"
DAILY = ("availability", "charging", "unmetered")
DROPOUTS = ("dropout_download", "dropout_training", "dropout_upload", "dropout_unmasking")
RATES = ("download_mbps", "examples_per_second", "upload_mbps")

Chance = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
Day = Annotated[
    tuple[Chance, ...],
    Meta(min_length=1, max_length=1440, description="a list of those, for equal parts of a day"),
]
Amount = Annotated[float, Meta(ge=1e-9, le=1e12, description="a positive number, 1e-9 to 1e12")]
Watts = Annotated[float, Meta(ge=0, le=1e12, description="a number from 0 to 1e12")]
Conditions = Annotated[
    tuple[Literal["charging", "unmetered"], ...],
    Meta(description='a list of "charging" and "unmetered"'),
]


class Device(Section, frozen=True, kw_only=True):
    """The devices of the segment NAME, in a [simulation](guides/populations.md). `all` stands for
    every client, and a segment's own figures override it.
    """

    share: Chance | None = None
    """The share of the clients that is put in this segment at random, if the data has none."""
    availability: Chance | Day | None = None
    """The chance of being online when a round starts. A list divides the day from midnight, so 24
    values are hours.

    Default: `1.0`
    """
    charging: Chance | Day | None = None
    """The chance of being plugged in, given in the same way.

    Default: `1.0`
    """
    unmetered: Chance | Day | None = None
    """The chance of being on an unmetered network, given in the same way.

    Default: `1.0`
    """
    battery: (
        Annotated[tuple[Chance, Chance], Meta(description="[lowest, highest], from 0 to 1")] | None
    ) = None
    """The battery's level is drawn uniformly from `[lowest, highest]` in each round.

    Default: full
    """
    examples_per_second: Amount | None = None
    """The speed of local training.

    Default: it takes no time
    """
    download_mbps: Amount | None = None
    """The download speed, in megabits per second.

    Default: it takes no time
    """
    upload_mbps: Amount | None = None
    """The upload speed, in megabits per second.

    Default: it takes no time
    """
    spread: Annotated[float, Meta(ge=0, le=5, description="a number from 0 to 5")] | None = None
    """How much devices differ. Each client's speed and bandwidth get a fixed log-normal factor with
    this σ.

    Default: `0.0`
    """
    dropout_download: Chance | None = None
    """The chance of leaving halfway through the download.

    Default: `0.0`
    """
    dropout_training: Chance | None = None
    """The chance of leaving during training, among those who get that far.

    Default: `0.0`
    """
    dropout_upload: Chance | None = None
    """The chance of leaving during the upload.

    Default: `0.0`
    """
    dropout_unmasking: Chance | None = None
    """Under secure aggregation, the chance of leaving after the upload. The update still counts.

    Default: `0.0`
    """
    compute_watts: Watts | None = None
    """The power drawn by training. Energy is modelled from it, and never measured."""
    radio_watts: Watts | None = None
    """The power drawn by a download or an upload."""
    battery_wh: Amount | None = None
    """The battery's capacity, in watt-hours."""


class Population(Section, frozen=True, kw_only=True):
    """All keys but `size`, `units` and `dropout` belong to the simulated
    [population](guides/populations.md). They never lower ε, and have no effect under `serve`.
    """

    size: Count | None = None
    """The public number of clients, after the holdout. With it, `plan` needs no data. A counted
    size is outside the guarantee.

    Default: counted in the data
    """
    units: Count | None = None
    """The approximate number of persons or examples that train, where each client holds many. It is
    public, guides the [automatic settings](guides/tables.md#the-auto-rule), and does not change ε.

    Default: `size` times `training.min_examples`
    """
    dropout: Chance | None = None
    """The chance that an invited client's update never arrives. It does not lower ε.

    Default: `0.0`, but `serve` needs it stated where amplified rounds can abort
    """
    deadline: Amount | None = None
    """Simulated seconds after which a round closes without its stragglers."""
    interval: Amount | None = None
    """The minimum time between the starts of two rounds, in simulated seconds.

    Default: `60.0`
    """
    start_hour: (
        Annotated[float, Meta(ge=0, le=1e6, description="a number from 0 to 1e6")] | None
    ) = None
    """When the first round starts, in hours after the first midnight.

    Default: `0.0`
    """
    require: Conditions | None = None
    """Conditions that a device must meet to take part: `"charging"`, `"unmetered"`."""
    min_battery: Chance | None = None
    """A device with a lower battery level does not take part."""
    trace: File | None = None
    """A [table](guides/populations.md#a-trace) of device figures by client, and optionally by hour.
    """
    min_segment: Count | None = None
    """Segments with fewer clients are merged in the summary and the report."""
    drift_steps: (
        Annotated[int, Meta(ge=1, le=100_000, description="a whole number from 1 to 100,000")]
        | None
    ) = None
    """Measures [drift](guides/populations.md#client-drift) after the run, with this many full-batch
    steps towards each optimum.
    """
    devices: dict[str, Device] | None = None

    @property
    def expected_dropout(self) -> float:
        return self.dropout or 0.0

    @property
    def is_modelled(self) -> bool:
        return bool(self.devices or self.trace or self.deadline or self.interval)

    @property
    def least_interval(self) -> float:
        return self.interval or 60.0

    def stated(self, *keys: str) -> list[object]:
        """The values that any table of devices gives to these keys."""
        values = (getattr(device, key) for device in (self.devices or {}).values() for key in keys)
        return [value for value in values if value is not None]
