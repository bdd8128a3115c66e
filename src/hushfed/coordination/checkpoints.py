"""A run's state and model, to and from its folder."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hushfed.coordination.setup import Setup
from hushfed.data.clients import checksum
from hushfed.errors import DataError, ModelError
from hushfed.learning.learner import Learner
from hushfed.privacy.mechanism import Mechanism
from hushfed.rounds.algorithm import State
from hushfed.rounds.round import RoundState
from hushfed.runs.checkpoint import (
    FLEET,
    MECHANISM,
    SERVER,
    Arrays,
    Position,
    prefixed,
    read_checkpoint,
    under,
    write_checkpoint,
)
from hushfed.runs.earlier import SERVED_DEFAULT, keep, read_earlier
from hushfed.runs.folder import RunFolder, digest, write_atomically
from hushfed.runs.ledger import Chain, Ledger, Sealed
from hushfed.runs.model_file import Interface, model_hash, with_header
from hushfed.runs.summary import Cost, quality_hash
from hushfed.spec.stages import StageName

BEST = "best/"


@dataclass(frozen=True)
class Saved:
    state: RoundState
    cost: Cost
    kept: Arrays  # The fleet's own.
    best: tuple[int, float] | None = None  # For early stopping: a round and its loss.
    best_server: State = field(default_factory=dict)  # What differed in that round's model.
    rewinds: int = 0  # Of those in the ledger, the number that were carried out.


class Checkpoints:
    """A run's checkpoint. It is written on another thread, while the next round trains."""

    def __init__(self, folder: RunFolder, setup: Setup, stage: StageName | None = None) -> None:
        self._path = folder.stage_checkpoint(stage) if stage else folder.checkpoint
        layout = setup.learner.layout
        structure = np.frombuffer(repr((layout.names, layout.shapes, layout.dtype)).encode(), "u1")
        self.folder, self._data, self._model = folder, setup.data_fingerprint, checksum(structure)
        self._fixed_weights = _sketch_of_fixed_weights(setup.learner)
        wanted = setup.plan.spec.run.keep_checkpoints
        self._earlier = 0 if stage else SERVED_DEFAULT * setup.is_real if wanted is None else wanted
        self._writer = ThreadPoolExecutor(1, "hushfed-checkpoint")
        self._pending: Future[None] | None = None

    def save(self, saved: Saved, chain: Chain) -> None:
        """It waits only for the one before. A user's algorithm may change its state in place."""
        self.wait()
        state = saved.state
        position = Position(
            round=state.round,
            aborted=state.aborted,
            skipped=state.skipped,
            steps=state.steps,
            rejected=state.rejected,
            best=saved.best,
            cost=saved.cost,
            ledger_head=chain.head,
            rewinds=saved.rewinds,
            data_fingerprint=self._data,
            model_fingerprint=self._model,
            fixed_weights=self._fixed_weights,
        )
        server = {name: tensor.numpy(force=True).copy() for name, tensor in state.server.items()}
        arrays = prefixed(SERVER, server) | prefixed(MECHANISM, state.mechanism.state())
        arrays |= prefixed(FLEET, saved.kept)
        arrays |= prefixed(BEST, {n: t.numpy(force=True) for n, t in saved.best_server.items()})
        # Until a rewind is carried out, the checkpoint that it names must stay.
        keeps = self._earlier if saved.rewinds == len(chain.rewinds) else 0
        self._pending = self._writer.submit(self._write, position, arrays, keeps)

    def _write(self, position: Position, arrays: Arrays, keeps: int) -> None:
        write_checkpoint(self._path, position, arrays)
        if keeps:
            keep(self.folder, position, arrays, keeps)

    def wait(self) -> None:
        """Until what was saved is on disk."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """After an error too, a round that has ended is saved."""
        self._writer.shutdown()

    def read(self) -> tuple[Position, Arrays] | None:
        """It refuses one of other data or another model."""
        if not self._path.exists():
            return None
        position, arrays = read_checkpoint(self._path)
        way_out = "Give the one that the run began with, or choose another --out."
        if position.data_fingerprint != self._data:
            raise DataError(f"The data is not that of the run in {self.folder.path}. {way_out}")
        if position.model_fingerprint != self._model:
            raise ModelError(f"The model is not that of the run in {self.folder.path}. {way_out}")
        if (fixed := position.fixed_weights) is not None and abs(
            fixed - self._fixed_weights
        ) > 1e-3:
            raise ModelError(
                "The model's frozen weights or buffers are not those of the run in "
                f"{self.folder.path}. {way_out}"
            )
        return position, arrays

    def load(self, mechanism: Mechanism) -> Saved | None:
        """`mechanism` is the first round's."""
        if (found := self.read()) is None:
            return None
        position, arrays = found
        state = RoundState(
            server={name: torch.tensor(array) for name, array in under(SERVER, arrays).items()},
            mechanism=mechanism.restored(position.round, under(MECHANISM, arrays)),
            steps=position.steps,
            aborted=position.aborted,
            skipped=position.skipped,
            rejected=position.rejected,
        )
        best = {name: torch.tensor(array) for name, array in under(BEST, arrays).items()}
        return Saved(
            state, position.cost, under(FLEET, arrays), position.best, best, position.rewinds
        )

    def earlier(self, chain: Chain, number: int) -> State:
        _, arrays = read_earlier(self.folder, chain, number)
        return {name: torch.tensor(array) for name, array in under(SERVER, arrays).items()}


def _sketch_of_fixed_weights(learner: Learner) -> float:
    """No checkpoint holds them. A hash would not do: another processor may round them otherwise."""
    module, travelling = learner.module, learner.layout.statistics
    frozen = [p for p in module.parameters() if not p.requires_grad]
    constant = [b for name, b in module.named_buffers() if name not in travelling]
    values = (t.detach().double().nan_to_num(0, 0, 0) for t in (*frozen, *constant))
    return sum(float(t.sum() / (t.norm() or 1)) for t in values)


def seal_model(
    folder: RunFolder,
    ledger: Ledger,
    module: nn.Module,
    interface: Interface,
    rounds: int,
    private_quality: dict[str, Any] | None = None,
    statistics: dict[str, Any] | None = None,
) -> None:
    """Enter the hashes of what is released in the ledger, then write it with the new head."""
    serialized = safetensors.torch.save(_unshared(module.state_dict()))
    described = msgspec.json.format(msgspec.json.encode(statistics)) if statistics else None
    ledger.append(
        Sealed(
            rounds=rounds,
            model_hash=model_hash(serialized, interface),
            quality_hash=quality_hash(private_quality),
            statistics_hash=digest(described) if described else None,
        )
    )
    if described:
        write_atomically(folder.statistics, described)
    head, rehearsal = ledger.chain.head, ledger.chain.opened.rehearsal
    write_atomically(folder.model, with_header(serialized, interface, head, rehearsal))


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tied weights are stored under each of their names, so that load_state_dict finds all."""
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in state.items()}
