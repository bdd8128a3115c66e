"""Hand-written JAX in FedJAX's manner: `jit(vmap(scan))` over blocks of clients.

It shuffles, clips and adds noise. Its cohort has a fixed size that the block divides, so it never
pads or recompiles. It has no accountant, ledger or checkpoint, and its randomness is not
cryptographic. Compilation counts as start-up.
"""

import math
import sys
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.trainers.jax_layers import Params, body_shapes, outputs
from benchmarks.trainers.job import Job
from benchmarks.workloads import CLIP, NOISE_MULTIPLIER, Workload


def initial_params(workload: Workload) -> Params:
    generator = np.random.default_rng(0)
    params = []
    for shape in [*body_shapes(workload), *pairwise(workload.widths)]:
        bound = math.prod(shape[:-1]) ** -0.5
        weight, bias = (generator.uniform(-bound, bound, size) for size in (shape, shape[-1]))
        params.append(jax.device_put((weight.astype(np.float32), bias.astype(np.float32))))
    return params


def batch_loss(workload: Workload, params: Params, x: Array, y: Array, key: Array) -> Array:
    found = outputs(workload, params, x, key)
    if workload.task == "classification":
        chosen = jax.nn.one_hot(y, found.shape[1])
        return -(chosen * jax.nn.log_softmax(found)).sum(1).mean()
    return jnp.square(found.reshape(y.shape) - y).mean()


def client_update(
    workload: Workload, unroll: bool, params: Params, x: Array, y: Array, keys: Array
) -> Params:
    def step(local: Params, batch: tuple[Array, Array, Array]) -> tuple[Params, None]:
        gradients = jax.grad(partial(batch_loss, workload))(local, *batch)
        return jax.tree.map(
            lambda value, slope: value - workload.lr * slope, local, gradients
        ), None

    trained, _ = lax.scan(step, params, (x, y, keys), unroll=unroll)
    return jax.tree.map(jnp.subtract, trained, params)


@partial(jax.jit, static_argnames=("workload", "unroll"), donate_argnames="total")
def add_block(
    workload: Workload,
    unroll: bool,
    params: Params,
    total: Params,
    data: tuple[Array, Array],
    rows: Array,
    seed: int,
) -> Params:
    """Add a block's clipped updates to `total`. `rows` has axes for client, step and example."""
    x, y = data
    keys = jax.random.split(jax.random.key(seed), rows.shape[:2])  # for dropout
    updates = jax.vmap(partial(client_update, workload, unroll, params))(x[rows], y[rows], keys)
    squares = sum(
        jnp.square(leaf).reshape(len(rows), -1).sum(1) for leaf in jax.tree.leaves(updates)
    )
    scales = CLIP / jnp.maximum(jnp.sqrt(squares), CLIP)
    return jax.tree.map(lambda sum_, leaf: sum_ + jnp.tensordot(scales, leaf, 1), total, updates)


@partial(jax.jit, static_argnames="cohort")
def apply_noisy_mean(params: Params, total: Params, seed: int, cohort: int) -> Params:
    leaves, structure = jax.tree.flatten(params)
    keys = structure.unflatten(jax.random.split(jax.random.key(seed), len(leaves)))

    def apply(value: Array, sum_: Array, key: Array) -> Array:
        return (
            value + (sum_ + NOISE_MULTIPLIER * CLIP * jax.random.normal(key, sum_.shape)) / cohort
        )

    return jax.tree.map(apply, params, total, keys)


class Simulation:
    def __init__(self, workload: Workload, data: Path, block: int, unroll: bool) -> None:
        self.workload = workload
        self.block = block
        self.unroll = unroll
        x, y = workload.read_data(data)
        self.data = jax.device_put(
            (x.reshape(-1, *workload.input_shape), y.reshape(-1, *y.shape[2:]))
        )
        self.params = initial_params(workload)
        self.generator = np.random.default_rng()

    def clipped_sum(self, clients: Sequence[int]) -> Params:
        workload = self.workload
        rows = np.add.outer(np.multiply(clients, workload.examples), np.arange(workload.examples))
        # NumPy shuffles much faster than XLA, which sorts.
        rows = self.generator.permuted(rows, axis=1).astype(np.int32)
        steps = workload.examples // workload.batch_size
        total = jax.tree.map(lambda leaf: jax.device_put(np.zeros_like(leaf)), self.params)
        blocks = rows.reshape(-1, self.block, steps, workload.batch_size)
        for seed, block in enumerate(blocks, start=int(self.generator.integers(2**30))):
            total = add_block(workload, self.unroll, self.params, total, self.data, block, seed)
        return total

    def train_round(self, cohort: int) -> int:
        size = self.block * math.ceil(cohort / self.block)
        clients = self.generator.choice(self.workload.population, size, replace=False)
        total = self.clipped_sum(clients.tolist())
        seed = int(self.generator.integers(2**31))
        self.params = apply_noisy_mean(self.params, total, seed, self.workload.cohort)
        jax.block_until_ready(self.params)
        return size


if __name__ == "__main__":
    *arguments, block, unroll = sys.argv[1:]
    job = Job.from_arguments(arguments)
    simulation = Simulation(job.workload, job.data, int(block), unroll == "True")
    simulation.train_round(1)  # compiles
    job.announce_first_round()
    job.time_rounds(simulation.train_round)
