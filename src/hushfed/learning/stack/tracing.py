"""Reads a module's forward pass as one call after another, whatever its classes are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from hushfed.errors import first_line
from hushfed.learning.generators import forked_generators, generator_states

Shape = tuple[int, ...]
HOMES = ("torch", "torch.nn.functional", "torch._C._nn", "_operator")
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}


class NotAChainError(Exception):
    """Its text completes the sentence "The model is no plain chain of layers, as ..."."""


def trace_calls(module: nn.Module, x: Tensor) -> list["Call"]:
    """`x` is a batch of at least three rows. The module is used up: give a copy."""
    try:
        graph = fx.GraphModule(module, trace_without_draws(_ThroughAllModules(), module, x.device))
        runs = [_values(graph, rows) for rows in (x, x[:2])]
    except NotAChainError:
        raise
    except Exception as error:
        cause = first_line(error).partition(". ")[0]
        raise NotAChainError(f"its forward pass cannot be traced ({cause})") from None
    return list(_calls(graph.graph, runs))


def trace_without_draws(tracer: fx.Tracer, module: nn.Module, device: torch.device) -> fx.Graph:
    """A number that is drawn while tracing would stay in the graph as a constant, or a branch."""
    with forked_generators(device):
        before = generator_states(device)
        graph = tracer.trace(module)
        if not before.equal(generator_states(device)):
            raise NotAChainError("it makes a random choice")
    return graph


class _ThroughAllModules(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return False


def _values(graph: fx.GraphModule, x: Tensor) -> dict[fx.Node, Any]:
    interpreter = fx.Interpreter(graph, garbage_collect_values=False)
    with torch.no_grad(), forked_generators(x.device):
        interpreter.run(x.clone())
    return interpreter.env


@dataclass(frozen=True)
class Call:
    """An operation on the one tensor that flows through the chain, its first argument."""

    name: str
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    before: Shape  # Of one row.
    after: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x, *self.arguments, **self.options)


def _calls(graph: fx.Graph, runs: list[dict[fx.Node, Any]]) -> Iterator[Call]:
    values = runs[0]
    flowing, *nodes = graph.nodes
    for node in nodes:
        if node.op == "output":
            if node.args[0] is not flowing:
                raise NotAChainError("it does not return its last result")
            return
        name = str(getattr(node.target, "__name__", node.target)).removesuffix("_")
        asks_shape = name in ("size", "getattr", "getitem") and isinstance(
            values[node], int | torch.Size
        )
        if node.op == "get_attr" or asks_shape:
            continue
        if node.op == "call_function" and node.target.__module__ not in HOMES:
            raise NotAChainError(f"it calls {name}, which is not one of torch's functions")
        others = [n for n in node.all_input_nodes if n is not flowing]
        constant = name in RESHAPES or all(other.op == "get_attr" for other in others)
        uses = [a for a in (*node.args, *node.kwargs.values()) if a is flowing]
        if not (constant and len(uses) == 1 and node.args and node.args[0] is flowing):
            raise NotAChainError(f"it branches, or computes its weights, at {name}")
        shapes = {
            (run[flowing].shape[1:], _row_shape(run[node], len(run[flowing]))) for run in runs
        }
        (before, after), *unlike = shapes
        if unlike or after is None:
            raise NotAChainError(f"{name} does not keep the rows apart")
        arguments, options = fx.map_arg((node.args[1:], dict(node.kwargs)), values.__getitem__)
        options = {key: value for key, value in options.items() if key != "inplace"}
        function = getattr(Tensor, name) if node.op == "call_method" else node.target
        yield Call(name, function, tuple(arguments), options, tuple(before), tuple(after))
        flowing = node


def _row_shape(value: object, rows: int) -> Shape | None:
    return value.shape[1:] if isinstance(value, Tensor) and value.shape[:1] == (rows,) else None
