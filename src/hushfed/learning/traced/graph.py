"""A straight list of ATen operators on tensors of fixed shapes, and how one is recorded."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
READS_VALUES = "it reads a tensor's values in Python, as item() and control flow on data do"
COPIES = (aten.detach.default, aten.alias.default, aten.clone.default)


class UntraceableError(Exception):
    """Its message says what the model does, and begins with "it"."""


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """Stands for a tensor that depends on the graph's inputs. Any other is in the graph itself."""

    shape: tuple[int, ...]


class Node(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Value | None]


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Any]

    def __call__(self, *tensors: Tensor) -> list[Any]:
        known: dict[Any, Any] = dict(zip(self.inputs, tensors, strict=True))
        for (operator, args, kwargs, results), spent in zip(self.nodes, self._spent, strict=True):
            named = kwargs and dict(zip(kwargs, _filled(kwargs.values(), known), strict=True))
            found = operator(*_filled(args, known), **named)
            if isinstance(found, Tensor):
                known[results[0]] = found
            elif found is not None:
                known.update(zip(results, found, strict=False))
            for value in spent:
                del known[value]
        return _filled(self.outputs, known)

    def returning(self, outputs: Sequence[Any]) -> "Graph":
        """Without the nodes that those outputs do not need."""
        needed, nodes = set(_values(outputs)), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.results):
                needed.update(_arguments(node))
                nodes.append(node)
        return Graph(self.inputs, nodes[::-1], outputs)

    def with_operators(self, chosen: Callable[[Any], Any]) -> "Graph":
        return replace(self, nodes=[n._replace(operator=chosen(n.operator)) for n in self.nodes])

    @property
    def peak_values(self) -> int:
        """The most values that are held at once, about."""
        held = {value: math.prod(value.shape) for value in self.inputs}
        now = peak = sum(held.values())
        for node, spent in zip(self.nodes, self._spent, strict=True):
            made = {value: math.prod(value.shape) for value in node.results if value}
            held |= made
            now += sum(made.values())
            peak = max(peak, now)
            now -= sum(held[value] for value in spent)
        return peak

    @cached_property
    def _spent(self) -> list[list[Value]]:
        """For each node, the values that nothing needs after it."""
        later, spent = set(_values(self.outputs)), []
        for node in reversed(self.nodes):
            spent.append(list({*_arguments(node), *_values(node.results)} - later))
            later.update(spent[-1])
        return spent[::-1]


def record(
    function: Callable[["Recorder"], Sequence[Tensor | None]],
    inputs: Sequence[Tensor],
    fixed: Iterable[Tensor] = (),
) -> Graph:
    """A graph that changes no tensor, of all that `function` does with `inputs`.

    The function may write to the inputs, but for those that are `fixed`, and may add others.
    """
    recorder = Recorder(inputs, fixed)
    with recorder:
        outputs = function(recorder)
    if not recorder.writes:
        return recorder.simplified(outputs)
    graph, given = recorder.graph(outputs), [tensor.detach() for tensor in recorder.inputs]

    def on_copies(*tensors: Tensor) -> list[Tensor]:
        return [t for t in graph(*(t.clone() for t in tensors)) if t is not None]

    again = Recorder(given, given)
    with again:
        found = iter(torch.func.functionalize(on_copies)(*given))
    return again.simplified([None if output is None else next(found) for output in outputs])


class Recorder(TorchDispatchMode):
    """It sees only its own thread, and costs a tenth of what `make_fx` does."""

    def __init__(self, inputs: Sequence[Tensor], fixed: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs: list[Tensor] = []
        self.writes = False
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._values: dict[int, Value] = {}  # By the id of a tensor, which `_tensors` keeps alive.
        self._tensors: dict[Value, Tensor] = {}
        self._varying: set[int] = set()  # Memory that depends on the inputs.
        self._fixed = set(map(memory_of, fixed))
        for tensor in inputs:
            self.add_input(tensor)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import it, which takes a second.

    def add_input(self, tensor: Tensor) -> None:
        self.inputs.append(tensor)
        self._inputs.append(self._new_value(tensor))
        self._varying.add(memory_of(tensor))

    def varies(self, given: Any) -> bool:
        """Whether a tensor, or one in a list, depends on the inputs."""
        if isinstance(given, list | tuple):
            return any(map(self.varies, given))
        return isinstance(given, Tensor) and memory_of(given) in self._varying

    def varying_results(self) -> list[Tensor]:
        given = set(map(id, self.inputs))
        return [t for t in self._tensors.values() if self.varies(t) and id(t) not in given]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, func = kwargs or {}, aten.clone.default if func is aten.lift_fresh.default else func
        noted = self._noted(args), {name: self._noted(value) for name, value in kwargs.items()}
        varies = self.varies([*args, *kwargs.values()])
        _check(func, args, varies)
        if func._schema.is_mutable:
            self._note_writes(func, args, kwargs, varies)
        found = func(*args, **kwargs)
        results = found if isinstance(found, list | tuple) else [found]
        tensors = [result for result in results if isinstance(result, Tensor)]
        if varies:
            self._varying.update(map(memory_of, tensors))
        if tensors or func._schema.is_mutable:
            values = [self._new_value(r) if isinstance(r, Tensor) else None for r in results]
            self._nodes.append(Node(func, *noted, values))
        elif varies and results:  # An empty list, as from unbinding no channels, reads nothing.
            raise UntraceableError(READS_VALUES)
        return found

    def graph(self, outputs: Sequence[Tensor | None]) -> Graph:
        return Graph(self._inputs, self._nodes, self._noted(outputs))

    def simplified(self, outputs: Sequence[Tensor | None]) -> Graph:
        """Only for a record without writes. What does not vary is worked out here, once."""
        known: dict[Any, Any] = {value: value for value in self._inputs}
        nodes, made = [], dict[Value | None, Node]()
        for operator, args, kwargs, results in self._nodes:
            args = _filled(args, known)
            kwargs = dict(zip(kwargs, _filled(kwargs.values(), known), strict=True))
            earlier = made.get(args[0]) if args and type(args[0]) is Value else None
            if earlier and {operator, earlier.operator} <= _RESHAPES:
                args[0] = earlier.args[0]
            node = Node(operator, args, kwargs, results)
            if not any(_arguments(node)):
                known |= {value: self._tensors[value].detach() for value in _values(results)}
            elif operator in COPIES and len(args[0].shape) != 1:
                # BatchNorm writes to its statistics without saying so, so their copies stay.
                known[results[0]] = args[0]
            elif earlier and operator is earlier.operator is aten.t.default:
                known[results[0]] = earlier.args[0]
            elif operator in _SHAPING and results[0] and results[0].shape == args[0].shape:
                known[results[0]] = args[0]
            else:
                known |= {value: value for value in results}
                made |= dict.fromkeys(results, node)
                nodes.append(node)
        graph = Graph(self._inputs, nodes, []).returning(_filled(self._noted(outputs), known))
        if any("as_strided" in str(node.operator) for node in graph.nodes):
            raise UntraceableError("it depends on how a tensor lies in memory")
        return graph.with_operators(lambda operator: _FOR_ANY_LAYOUT.get(operator, operator))

    def _new_value(self, tensor: Tensor) -> Value:
        value = self._values[id(tensor)] = Value(tuple(tensor.shape))
        self._tensors[value] = tensor
        return value

    def _noted(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(self._noted, given))
        if not isinstance(given, Tensor):
            return given
        if value := self._values.get(id(given)):
            return value
        if self.varies(given):
            raise UntraceableError("it reaches a tensor's memory past torch's operators")
        self._fixed.add(memory_of(given))
        given.data_ptr()  # Copies a lazy clone now, which threads must not race to do.
        return given

    def _note_writes(self, func: Any, args: Any, kwargs: dict[str, Any], varies: bool) -> None:
        self.writes = True
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given: Any = args[place] if place < len(args) else kwargs.get(argument.name)
                written = {memory_of(t) for t in (given if isinstance(given, list) else [given])}
                if written & self._fixed:
                    raise UntraceableError(
                        "it writes to a weight, or to state that should be fixed"
                    )
                self._varying |= written if varies else set()


def _check(func: Any, args: Any, varies: bool) -> None:
    if torch.Tag.nondeterministic_seeded in func.tags:
        raise UntraceableError("it draws random numbers other than dropout's masks")
    if varies and torch.Tag.dynamic_output_shape in func.tags:
        indices = args[1] if func is aten.index.Tensor else None
        if indices is None or any(i is not None and i.dtype == torch.bool for i in indices):
            raise UntraceableError("the shape of a tensor depends on its values")


def memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _filled(arguments: Iterable[Any], known: dict[Any, Any]) -> list[Any]:
    return [
        known[a] if type(a) is Value else _filled(a, known) if type(a) is list else a
        for a in arguments
    ]


def _values(arguments: Iterable[Any]) -> Iterator[Value]:
    for argument in arguments:
        if type(argument) is Value:
            yield argument
        elif type(argument) is list:
            yield from _values(argument)


def _arguments(node: Node) -> Iterator[Value]:
    return _values([*node.args, *node.kwargs.values()])


def _copy(like: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(like.device, like.dtype).expand(like.shape)


_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_SHAPING = {*_RESHAPES, aten.expand.default}
_FOR_ANY_LAYOUT = {
    **dict.fromkeys(_RESHAPES, aten.reshape.default),
    aten.copy.default: _copy,
}
