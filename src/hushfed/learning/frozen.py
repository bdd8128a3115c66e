"""Cuts a model after its frozen first layers, which then run once for each example."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from hushfed.data.clients import Array, Block, Clients, Groups, HeldOut, Indices
from hushfed.learning.generators import forked_generators, generator_states, seed_generators
from hushfed.learning.inputs import Inputs, takes_by_name
from hushfed.learning.learner import Learner
from hushfed.learning.module_state import differs, holdings
from hushfed.learning.side_effects import Watcher, has_forward_hooks
from hushfed.learning.stack.tracing import trace_without_draws

CACHE_BYTES = 1 << 30
CHUNK_ROWS = 256
TRIAL_ROWS = 4


@dataclass(frozen=True)
class FrozenPrefix:
    learner: Learner  # Over the frozen layers alone.

    def features(self, x: Array) -> Array:
        with torch.no_grad(), self.learner.working_copy() as module:
            chunks = (
                self.learner.forward(module, x[i : i + CHUNK_ROWS].copy())
                for i in range(0, len(x), CHUNK_ROWS)
            )
            return torch.cat(list(chunks)).cpu().numpy()

    def over(self, clients: Clients) -> Clients:
        if isinstance(clients, Block) and clients.sizes.sum() > len(clients.x):
            # Made-up clients that share rows share those rows' features too.
            return Block(self.features(clients.x), clients.y, clients.groups)
        return _PrefixedClients(clients, self)


class _PrefixedClients:
    """Each client's features are computed from its rows alone, and kept while there is room."""

    def __init__(self, clients: Clients, prefix: FrozenPrefix) -> None:
        self._clients, self._prefix = clients, prefix
        self._kept: dict[int, tuple[Array, Array]] = {}
        self._room = CACHE_BYTES

    @property
    def sizes(self) -> Indices:
        return self._clients.sizes

    def select(self, clients: Indices) -> Block:
        sizes = self.sizes[clients]
        xs, ys = zip(*map(self._rows, clients[sizes > 0].tolist()), strict=True)
        return Block(np.concatenate(xs), np.concatenate(ys), Groups.consecutive(sizes))

    def fingerprint(self) -> int:
        return self._clients.fingerprint()

    def _rows(self, client: int) -> tuple[Array, Array]:
        if (rows := self._kept.get(client)) is None:
            x, y = self._clients.select(np.array([client])).take(
                np.arange(self.sizes[client])[None]
            )
            rows = self._prefix.features(x[0]), y[0]
            if self._room >= (size := rows[0].nbytes + rows[1].nbytes + 512):
                self._kept[client], self._room = rows, self._room - size
        return rows


def split_frozen(learner: Learner, x: Array) -> tuple[FrozenPrefix, Learner] | None:
    """The frozen layers and a learner over the rest, if the two together do what the model does."""
    frozen = any(not p.requires_grad for p in learner.module.parameters())
    if not (frozen or any(map(_is_fixed_block, learner.module.modules()))):
        return None
    if learner.needs_loop or has_forward_hooks(learner.module):
        return None
    try:
        with forked_generators(learner.device), torch.no_grad():
            return _split(learner, x)
    except Exception:  # What cannot be traced or cut is trained whole.
        return None


def past_frozen(learner: Learner, test: HeldOut) -> tuple[Learner, HeldOut]:
    """For repeated evaluation: the rows' features and the rest of the model, where they fit."""
    sample = test.x[:TRIAL_ROWS]
    if split := split_frozen(replace(learner, module=learner.fresh_module().eval()), sample):
        prefix, rest = split
        if prefix.features(sample).nbytes // len(sample) * len(test.x) <= CACHE_BYTES:
            return rest, replace(test, x=prefix.features(test.x))
    return learner, test


def _split(learner: Learner, x: Array) -> tuple[FrozenPrefix, Learner] | None:
    root = learner.fresh_module()
    nodes = list(_trace(root, learner.inputs(x), learner.device).nodes)
    # Tracing runs the assignments in a forward pass, and the graph leaves them out.
    if any(differs(held.value, held.in_copy(root)) for held in holdings(learner.module)):
        return None
    live = _first_live(learner, replace(learner, module=root).fresh_module(), nodes, x)
    for end in range(live, 1, -1):
        before, after = nodes[:end], nodes[end:]
        crossing = [n for n in before if n.op != "get_attr" and not set(n.users) <= set(before)]
        if len(crossing) == 1 and any(_is_worth_keeping(root, node) for node in before):
            break
    else:
        return None
    constants = [node for node in before if node.op == "get_attr"]
    first = _Part(root, _forward(root, nodes[0], before[1:], crossing[0]))
    rest = _Part(root, _forward(root, crossing[0], constants + after[:-1], after[-1].args[0]))
    prefix = FrozenPrefix(replace(learner, module=first))
    tail = replace(learner, module=rest, integer_inputs=False)
    features = prefix.features(x)
    alone = np.concatenate([prefix.features(x[:1]), prefix.features(x[1:])])
    whole, halves = _seeded_pass(learner, x), _seeded_pass(tail, features)
    sound = features.dtype.kind == "f" and features.shape == alone.shape and len(features) == len(x)
    close = sound and np.abs(features - alone).max() <= 1e-5 * np.abs(features).max()
    alike = all((a - b).norm() <= 1e-4 * a.norm() for a, b in zip(whole, halves, strict=True))
    return (prefix, tail) if close and alike else None


def _trace(root: nn.Module, inputs: Inputs, device: torch.device) -> fx.Graph:
    """A graph with one argument, which is the dictionary where the inputs have names."""
    try:
        graph = trace_without_draws(_KeepFrozenWhole(), root, device)
    except Exception:
        graph = trace_without_draws(_KeepAllWhole(), root, device)
    if takes_by_name(root, inputs):
        arguments = graph.find_nodes(op="placeholder")
        with graph.inserting_before(arguments[0]):
            source = graph.placeholder("inputs")
        for argument in arguments:
            with graph.inserting_before(argument):
                found = graph.call_method("get", (source, argument.target, *argument.args))
            argument.replace_all_uses_with(found)
            graph.erase_node(argument)
    return graph


class _KeepAllWhole(fx.Tracer):
    """Nor need a trained block be, such as a transformer's with its adapters."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not isinstance(m, nn.Sequential)


class _KeepFrozenWhole(fx.Tracer):
    """A frozen backbone need not be traceable inside."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_fixed_block(m) or super().is_leaf_module(m, module_qualified_name)


def _is_fixed_block(module: nn.Module) -> bool:
    """Nothing in it trains, and it is more than one of torch's cheap, weightless layers."""
    flags = [p.requires_grad for p in module.parameters()]
    return not any(flags) and (bool(flags) or not type(module).__module__.startswith("torch."))


def _is_worth_keeping(root: nn.Module, node: fx.Node) -> bool:
    block = node.op == "call_module" and _is_fixed_block(root.get_submodule(str(node.target)))
    return block or bool(_state(root, node, nn.Parameter))


class _Part(nn.Module):
    """Some of a module's forward pass, over all of its state under the same names."""

    def __init__(self, root: nn.Module, forward: Callable[[nn.Module, Inputs], Any]) -> None:
        super().__init__()
        vars(self).update(vars(root))
        self._part_forward = forward

    def forward(self, inputs: Inputs, /) -> Any:
        return self._part_forward(self, inputs)


def _forward(root: nn.Module, source: fx.Node, nodes: Iterable[fx.Node], result: Any) -> Any:
    """A plain function: a GraphModule is compiled anew, and never freed, each time it is copied."""
    graph = fx.Graph()
    copies = {source: graph.placeholder("x")}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(result, copies.__getitem__))
    for node in [node for node in graph.nodes if node.op == "get_attr" and not node.users]:
        graph.erase_node(node)
    return type(fx.GraphModule(root, graph)).forward


def _first_live(learner: Learner, root: nn.Module, nodes: list[fx.Node], x: Array) -> int:
    """Where the first node stands that trains, draws, changes a buffer or branches on its rows."""
    changing = {id(root.get_buffer(name)) for name in learner.changing_buffers}
    interpreter = fx.Interpreter(root, graph=nodes[0].graph)
    interpreter.env, states = {nodes[0]: learner.inputs(x.copy())}, generator_states(learner.device)
    for position, node in enumerate(nodes[1:], start=1):
        if any(t.requires_grad or id(t) in changing for t in _state(root, node, Tensor)):
            return position
        with Watcher() as watcher:
            interpreter.env[node] = interpreter.run_node(node)
        if watcher.reads_values or not torch.equal(states, generator_states(learner.device)):
            return position
    return 0


def _state(root: nn.Module, node: fx.Node, kind: type[Tensor]) -> list[Tensor]:
    """The parameters and buffers that a node reads."""
    found: list[object] = []
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        found += [*module.parameters(), *module.buffers()]
    for source in node.all_input_nodes:
        if source.op == "get_attr":
            owner, _, name = str(source.target).rpartition(".")
            found.append(getattr(root.get_submodule(owner), name))
    return [tensor for tensor in found if isinstance(tensor, kind)]


def _seeded_pass(learner: Learner, x: Array) -> list[Tensor]:
    """The output and some gradients of it, since a trace drops `torch.no_grad`."""
    seed_generators(learner.device, 0)
    module = learner.fresh_module()
    weights = [module.get_parameter(name) for name in learner.layout.parameters]
    with torch.enable_grad():
        output = learner.forward(module, x.copy())
        slopes = torch.autograd.grad(output, weights, torch.randn_like(output), allow_unused=True)
    return [output, *(slope.to_dense() for slope in slopes if slope is not None)]
