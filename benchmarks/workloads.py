"""What is trained: FedAvg with one local epoch of SGD, and noise on the sum or by DP-SGD."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

CLIP = 1.0
NOISE_MULTIPLIER = 1.0
GATES = {"gru": 3, "lstm": 4}
VOCABULARY, ENCODER_LAYERS, HEADS, FEEDFORWARD = 100, 2, 4, 64
MODELS = Path(__file__).resolve().with_name("models.py")

Settings = Mapping[str, str | int | float]


class Convolution(NamedTuple):
    inputs: int
    outputs: int
    kernel: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model and a population of equal clients. Make variants with `dataclasses.replace`."""

    name: str
    factory: str  # a function of models.py; the next four fields describe it without torch
    input_shape: tuple[int, ...]
    convolutions: tuple[Convolution, ...] = ()
    body: Literal["gru", "lstm", "transformer", "dropout"] | None = None  # besides dense layers
    widths: tuple[int, ...]
    task: Literal["classification", "regression"] = "classification"
    unit: Literal["client", "example"] = "client"
    examples: int  # of each client
    batch_size: int
    cohort: int
    population: int
    lr: float = 0.05
    rounds: int  # about two seconds of hushfed on a fast core
    aim: int

    @property
    def operations_per_update(self) -> int:
        """Floating-point operations in the matrix products of one client's ordinary training."""
        length = self.input_shape[-1]
        products = []
        for layer in self.convolutions:
            length -= layer.kernel - 1
            products.append(length * math.prod(layer))
        if self.body in GATES:
            steps, hidden = self.input_shape[0], self.widths[0]
            products += [steps * GATES[self.body] * hidden * n for n in (length, hidden)]
        if self.body == "transformer":
            width = self.widths[0]
            each_token = 4 * width**2 + 2 * width * FEEDFORWARD + 2 * length * width
            products += [0, ENCODER_LAYERS * length * each_token]  # a look-up is no product
        products += [inputs * outputs for inputs, outputs in pairwise(self.widths)]
        # Each layer has an output and two gradients, but nobody needs the data's gradient.
        return 2 * self.examples * (3 * sum(products) - products[0])

    def write_data(self, path: Path) -> None:
        """Write random examples, sorted by client, as an uncompressed `.npz`."""
        generator = np.random.default_rng(0)
        rows = self.population * self.examples
        x = (
            generator.integers(VOCABULARY, size=(rows, *self.input_shape))
            if self.body == "transformer"
            else generator.standard_normal((rows, *self.input_shape), dtype=np.float32)
        )
        targets = rows if self.widths[-1] == 1 else (rows, self.widths[-1])
        y = (
            generator.integers(self.widths[-1], size=rows)
            if self.task == "classification"
            else generator.standard_normal(targets, dtype=np.float32)
        )
        np.savez(path, x=x, y=y, client=np.arange(rows) // self.examples)

    def read_data(self, path: Path) -> tuple[NDArray[np.float32], NDArray[np.generic]]:
        """Read what `write_data` wrote, with axes for the client and the example."""
        with np.load(path) as arrays:
            x, y = arrays["x"], arrays["y"]
        clients = (self.population, self.examples)
        return x.reshape(*clients, *self.input_shape), y.reshape(*clients, *y.shape[1:])

    def write_spec(self, path: Path, data: Path, **changes: Settings) -> None:
        """Write hushfed's spec; `run={"threads": 2}` adds to or overrides the section `run`.

        It has no seed, so that noise and sampling cost what they cost in a real run.
        """
        sections: dict[str, Settings] = {
            "data": {"path": str(data.resolve()), "task": self.task},
            "model": {"factory": f"{MODELS}:{self.factory}"},
            "training": {
                "rounds": self.rounds,
                "sampling": "poisson",
                "cohort": self.cohort,
                "batch_size": self.batch_size,
                "lr": self.lr,
            },
            "aggregation": {"clip": CLIP},
            # The budget is there to be accounted, never to stop the run.
            "privacy": {"epsilon": 1000.0, "delta": 1e-5, "noise_multiplier": NOISE_MULTIPLIER},
        }
        if self.unit == "example":
            local = {"rounds": self.rounds, "batch_size": self.batch_size, "lr": self.lr}
            sections["training"] = {**local, "min_examples": self.examples}
            sections["privacy"] = {**sections["privacy"], "unit": "example"}
        lines = [f'name = "{self.name}"']
        for section in sections | changes:
            settings = {**sections.get(section, {}), **changes.get(section, {})}
            lines += ["", f"[{section}]"]
            lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        path.write_text("\n".join(lines) + "\n")


RECURRENT: tuple[tuple[Literal["gru", "lstm"], int, int], ...] = (("gru", 90, 15), ("lstm", 75, 3))
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            name="big-clients",
            factory="wide_dense",
            input_shape=(784,),
            widths=(784, 600, 100, 10),
            examples=600,
            batch_size=60,
            cohort=30,
            population=100,
            rounds=8,
            aim=3,
        ),
        Workload(
            name="tiny-clients",
            factory="tiny_dense",
            input_shape=(64,),
            widths=(64, 64, 10),
            examples=32,
            batch_size=16,
            cohort=500,
            population=10_000,
            rounds=250,
            aim=30,
        ),
        Workload(
            name="meter-cnn",
            factory="meter_cnn",
            input_shape=(1, 48),
            convolutions=(Convolution(1, 16, 9), Convolution(16, 16, 5)),
            widths=(576, 64, 1),
            task="regression",
            examples=256,
            batch_size=32,
            cohort=50,
            population=300,
            lr=0.01,
            rounds=40,
            aim=4,
        ),
        Workload(
            name="wide-model",
            factory="wide_dense",
            input_shape=(784,),
            widths=(784, 600, 100, 10),
            examples=20,
            batch_size=10,
            cohort=200,
            population=3_000,
            rounds=24,
            aim=8,
        ),
        *(
            Workload(
                name=body,
                factory=body,
                input_shape=(48, 1),
                body=body,
                widths=(32, 6),
                task="regression",
                examples=16,
                batch_size=8,
                cohort=64,
                population=400,
                rounds=rounds,
                aim=aim,
            )
            for body, rounds, aim in RECURRENT
        ),
        Workload(
            name="transformer",
            factory="transformer",
            input_shape=(16,),
            body="transformer",
            widths=(32, 10),
            examples=16,
            batch_size=4,
            cohort=64,
            population=400,
            rounds=24,
            aim=6,
        ),
        Workload(
            name="dropout",
            factory="dense_with_dropout",
            input_shape=(64,),
            body="dropout",
            widths=(64, 64, 10),
            examples=32,
            batch_size=16,
            cohort=300,
            population=3_000,
            rounds=180,
            aim=15,
        ),
        Workload(
            name="dp-sgd-dense",
            factory="digits_dense",
            input_shape=(784,),
            widths=(784, 128, 10),
            unit="example",
            examples=2_000,
            batch_size=64,
            cohort=4,
            population=4,
            rounds=12,
            aim=3,
        ),
        Workload(
            name="dp-sgd-lstm",
            factory="lstm",
            input_shape=(48, 1),
            body="lstm",
            widths=(32, 6),
            task="regression",
            unit="example",
            examples=2_000,
            batch_size=64,
            cohort=4,
            population=4,
            rounds=6,
            aim=3,
        ),
    )
}
BY_CLIENT = [name for name, workload in WORKLOADS.items() if workload.unit == "client"]
