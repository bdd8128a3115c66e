"""What comes before the dense layers of a workload's model, written out for JAX."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.workloads import ENCODER_LAYERS, FEEDFORWARD, GATES, HEADS, VOCABULARY, Workload

# A weight and a bias for each layer. Weights end in (inputs, outputs), as XLA prefers.
Params = list[tuple[Array, Array]]


def body_shapes(workload: Workload) -> list[tuple[int, ...]]:
    """Each layer's weight. One with a single axis is a LayerNorm's."""
    width = workload.widths[0]
    if workload.body in GATES:
        gates = GATES[workload.body] * width
        return [(workload.input_shape[-1], gates), (width, gates)]
    if workload.body == "transformer":
        attention = [(width, 3 * width), (width, width), (width,)]
        feedforward = [(width, FEEDFORWARD), (FEEDFORWARD, width), (width,)]
        return [(VOCABULARY, width), *(attention + feedforward) * ENCODER_LAYERS]
    if workload.body == "dropout":
        return [workload.widths[1:2]]
    return [(layer.kernel, layer.inputs, layer.outputs) for layer in workload.convolutions]


def outputs(workload: Workload, params: Params, x: Array, key: Array) -> Array:
    depth = len(body_shapes(workload))
    body, dense = params[:depth], params[depth:]
    if workload.body in GATES:
        x = _last_state(workload.body, body, x)
    elif workload.body == "transformer":
        x = _encoded(body, x, key).mean(1)
    elif workload.body == "dropout":
        x = _dropout(jax.nn.relu(_norm(body[0], _dense(dense.pop(0), x))), 0.2, key)
    elif body:
        x = x.swapaxes(1, 2)
        for weight, bias in body:
            layout = ("NWC", "WIO", "NWC")
            x = lax.conv_general_dilated(x, weight, (1,), "VALID", dimension_numbers=layout)
            x = jax.nn.relu(x + bias)
    x = x.reshape(len(x), -1)
    for layer in dense[:-1]:
        x = jax.nn.relu(_dense(layer, x))
    return _dense(dense[-1], x)


def _dense(layer: tuple[Array, Array], x: Array) -> Array:
    return x @ layer[0] + layer[1]


def _norm(layer: tuple[Array, Array], x: Array) -> Array:
    return jax.nn.standardize(x) * layer[0] + layer[1]


def _dropout(x: Array, share: float, key: Array) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - share, x.shape), x / (1 - share), 0)


def _last_state(kind: str, layers: Params, x: Array) -> Array:
    def step(carried: tuple[Array, Array], inputs: Array) -> tuple[tuple[Array, Array], None]:
        state, cells = carried
        hidden = _dense(layers[1], state)
        gates = jnp.split(inputs + hidden, GATES[kind], 1)
        first, second = jax.nn.sigmoid(gates[0]), jax.nn.sigmoid(gates[1])
        if kind == "gru":
            width = state.shape[1]
            candidate = jnp.tanh(inputs[:, -width:] + first * hidden[:, -width:])
            return (candidate + second * (state - candidate), cells), None
        cells = second * cells + first * jnp.tanh(gates[2])
        return (jax.nn.sigmoid(gates[3]) * jnp.tanh(cells), cells), None

    zeros = jnp.zeros((len(x), len(layers[1][0])))
    (state, _), _ = lax.scan(step, (zeros, zeros), _dense(layers[0], x.swapaxes(0, 1)))
    return state


def _encoded(layers: Params, tokens: Array, key: Array) -> Array:
    x, keys = layers[0][0][tokens], iter(jax.random.split(key, 4 * ENCODER_LAYERS))
    for first in range(1, len(layers), 6):
        inner, outer, norm, wider, narrower, last_norm = layers[first : first + 6]
        heads = _dense(inner, x).reshape(*x.shape[:2], 3, HEADS, -1)
        queries, known, values = heads.transpose(2, 0, 3, 1, 4)
        scores = queries @ known.swapaxes(2, 3) / math.sqrt(queries.shape[-1])
        attended = _dropout(jax.nn.softmax(scores), 0.1, next(keys)) @ values
        attended = _dense(outer, attended.swapaxes(1, 2).reshape(x.shape))
        x = _norm(norm, x + _dropout(attended, 0.1, next(keys)))
        hidden = _dropout(jax.nn.relu(_dense(wider, x)), 0.1, next(keys))
        x = _norm(last_norm, x + _dropout(_dense(narrower, hidden), 0.1, next(keys)))
    return x
