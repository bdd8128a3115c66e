"""The whole spec, and its sections under one name."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from hushfed.spec.sections.data import Data, Encoding, Partition
from hushfed.spec.sections.extensions import Compression, Gossip, Hostile, Personalisation
from hushfed.spec.sections.keys import Flag, Label, Section, Seed, Task, Text, is_live
from hushfed.spec.sections.model import Model
from hushfed.spec.sections.population import Population
from hushfed.spec.sections.privacy import (
    EarlyStopping,
    Evaluation,
    Privacy,
    Scaling,
    SecureAggregation,
)
from hushfed.spec.sections.training import (
    Aggregation,
    Controller,
    Deployment,
    Run,
    Schedule,
    Server,
    Training,
)

__all__ = [
    "CODE_KEYS",
    "METRIC",
    "Aggregation",
    "Compression",
    "Controller",
    "Data",
    "Deployment",
    "EarlyStopping",
    "Encoding",
    "Evaluation",
    "Gossip",
    "Hostile",
    "Label",
    "Model",
    "Partition",
    "Personalisation",
    "Population",
    "Privacy",
    "Run",
    "Scaling",
    "Schedule",
    "Section",
    "SecureAggregation",
    "Server",
    "Spec",
    "Task",
    "Training",
]


# The keys that can name Python code, by the role under which a run stores its file.
CODE_KEYS = {
    "factory": ("model", "factory"),
    "loss": ("model", "loss"),
    "algorithm": ("training", "algorithm"),
    "client_optimizer": ("training", "optimizer"),
    "client_update": ("training", "update"),
    "server_optimizer": ("server", "optimizer"),
}
METRIC = "metric_"  # With its place in model.metrics, a metric's role.


class Spec(Section, frozen=True, kw_only=True):
    """A frozen spec, as `load_spec` returns it. Its attributes are the TOML's keys."""

    format: Literal[1] = 1
    """The version of this file format."""
    name: Text = "run"
    """Shown in the summary and the report.

    Default: the file's name
    """
    purpose: Text | None = None
    """What the model is for. Shown in the report."""
    authorization: Text | None = None
    """Why this data may be used. Shown in the report."""
    seed: Seed | None = None
    """Makes the run a repeatable rehearsal, which is not private from anyone who has the spec.
    Without it, noise and cohorts come from the operating system; the holdout, the partition and the
    first weights still repeat.
    """
    tuned_on_data: Flag = False
    """Says that settings were chosen by exact scores on the private data, which no ε covers.
    `sweep` sets it in `best.toml`, and the published copy then says so.
    """
    automatic: Annotated[tuple[str, ...], Meta(description="a list of keys")] | None = None
    """Not for setting: `load_spec` lists here the unset keys that the plan will choose."""
    data: Data = Data()
    model: Model = Model()
    training: Training = Training()
    server: Server = Server()
    aggregation: Aggregation = Aggregation()
    schedule: Schedule | None = None
    controller: Controller | None = None
    privacy: Privacy | None = None
    secure_aggregation: SecureAggregation | None = None
    scaling: Scaling | None = None
    evaluation: Evaluation | None = None
    early_stopping: EarlyStopping | None = None
    population: Population = Population()
    compression: Compression | None = None
    personalisation: Personalisation | None = None
    hostile: Hostile | None = None
    gossip: Gossip | None = None
    deployment: Deployment | None = None
    run: Run = Run()

    @property
    def setup_seed(self) -> int:
        """Seeds what is public and must outlast a restart: holdout, partition, first weights."""
        return self.seed or 0

    @property
    def code(self) -> dict[str, str]:
        """Each "file.py:name" that it holds, by role."""
        return {role: value for role, value in self.references.items() if not is_live(value)}

    @property
    def references(self) -> dict[str, str]:
        """Those, and the hooks that were given from Python."""
        values = {
            role: getattr(getattr(self, table), key) for role, (table, key) in CODE_KEYS.items()
        }
        values |= {f"{METRIC}{i}": value for i, value in enumerate(self.model.metrics or ())}
        return {role: value for role, value in values.items() if value and ":" in value}

    @property
    def for_clients(self) -> "Spec":
        """Without the code that only a coordinator runs."""
        server = (
            replace(self.server, optimizer="sgd") if ":" in self.server.optimizer else self.server
        )
        return replace(self, server=server, model=replace(self.model, metrics=None))

    def with_code(self, role: str, reference: str) -> "Spec":
        table, key = CODE_KEYS[role]
        return replace(self, **{table: replace(getattr(self, table), **{key: reference})})

    @property
    def reads_cells(self) -> bool:
        """Whether the run takes its rows in cell form, unscaled: see `data/cell_form.py`."""
        return (
            (self.data.encoding or Encoding()).scale == "private"
            or self.model.kind in ("auto", "trees")
            or self.data.task == "statistics"
        )

    @property
    def checks_in(self) -> bool:
        return self.training.sampling == "check-in"

    @property
    def uses_helper(self) -> bool:
        return self.secure_aggregation is not None and self.secure_aggregation.protocol == "helper"

    @property
    def helper_adds_noise(self) -> bool:
        privacy = self.privacy
        shared = privacy and privacy.trust == "distributed" and not privacy.is_within_clients
        return bool(self.uses_helper and shared)

    @property
    def task_is_statistics(self) -> bool:
        return self.data.task == "statistics"

    @property
    def boosts_trees(self) -> bool:
        return self.model.kind in ("auto", "trees") and not self.task_is_statistics

    @property
    def works_on_cells(self) -> bool:
        """Whether its own rounds take the cells as they are, with no network."""
        return self.boosts_trees or self.task_is_statistics

    @property
    def trains_by_fedavg(self) -> bool:
        return self.training.algorithm is None and not self.works_on_cells

    @property
    def sends_model_alone(self) -> bool:
        """Whether a round broadcasts nothing but the model's values."""
        return self.trains_by_fedavg and not self.reads_cells

    @property
    def has_bounded_uploads(self) -> bool:
        """Whether what a client sends, times its weight, is within a known clip."""
        privacy, options = self.privacy, self.aggregation
        noised = privacy is not None and (privacy.trust == "local" or privacy.is_within_clients)
        return options.clip is not None and options.weighting != "examples" and not noised
