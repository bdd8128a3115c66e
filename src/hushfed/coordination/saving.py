"""A run's state and model, to and from its folder."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hushfed.coordination.subject import Subject
from hushfed.data.clients import checksum
from hushfed.errors import DataError, ModelError
from hushfed.learning.learner import Learner
from hushfed.rounds.fleet import Fleet
from hushfed.rounds.state import Correlation, State
from hushfed.runs.chain import Sealed
from hushfed.runs.checkpoint import Arrays, Position, read_checkpoint, write_checkpoint
from hushfed.runs.folder import RunFolder, write_atomically
from hushfed.runs.ledger import Ledger
from hushfed.runs.model_file import Interface, model_hash, with_header
from hushfed.runs.summary import Cost

FLEET = "fleet/"


@dataclass(frozen=True)
class Saved:
    state: State
    cost: Cost
    kept: Arrays  # The fleet's own.


Save = Callable[[Saved, str], None]


@dataclass(frozen=True)
class Checkpoints:
    folder: RunFolder
    data_fingerprint: int
    model_fingerprint: int
    fixed_weights: float
    _pending: list[Callable[[], Future[None]]] = field(default_factory=list)

    @staticmethod
    def of(folder: RunFolder, subject: Subject) -> "Checkpoints":
        layout = subject.learner.layout
        structure = np.frombuffer(repr((layout.names, layout.shapes, layout.dtype)).encode(), "u1")
        fixed = _sketch_of_fixed_weights(subject.learner)
        return Checkpoints(folder, subject.data_fingerprint, checksum(structure), fixed)

    def save(self, saved: Saved, ledger_head: str) -> None:
        state = saved.state
        position = Position(
            round=state.round,
            aborted=state.aborted,
            steps=state.steps,
            rejected=state.rejected,
            clip=state.clip,
            controller=state.controller,
            spent=state.spent,
            scores=state.scores,
            best=state.best,
            noise_position=state.correlation.position if state.correlation else 0,
            cost=saved.cost,
            ledger_head=ledger_head,
            data_fingerprint=self.data_fingerprint,
            model_fingerprint=self.model_fingerprint,
            fixed_weights=self.fixed_weights,
        )
        arrays: Arrays = {f"moment{i}": moment.numpy() for i, moment in enumerate(state.moments)}
        arrays |= {"params": state.params.numpy(), "invitations": state.invitations}
        arrays |= {FLEET + name: array for name, array in saved.kept.items()}
        if now := state.correlation:
            arrays |= {"noise_key": np.frombuffer(now.key, "u1"), "next_allowed": now.next_allowed}
            arrays |= {} if now.buffers is None else {"noise_buffers": now.buffers.numpy()}
        write_checkpoint(self.folder.checkpoint, position, arrays)

    @contextmanager
    def in_background(self, fleet: Fleet) -> Iterator[Save]:
        """A `save` that waits only for the one before it, so the next round trains meanwhile.

        The fleet says when it begins, since it takes Python's lock from the round's own start.
        """

        def save(saved: Saved, ledger_head: str) -> None:
            self.wait()
            begin = partial(writer.submit, self.save, saved, ledger_head)
            self._pending.append(fleet.prepare(begin))

        with ThreadPoolExecutor(1) as writer:
            try:
                yield save
            finally:  # After an error too, a round that has ended is saved.
                for begun in self._pending:
                    begun()
        self.wait()

    def wait(self) -> None:
        """Until what was saved in the background is on disk."""
        while self._pending:
            self._pending.pop()().result()

    def load(self) -> Saved | None:
        if not self.folder.checkpoint.exists():
            return None
        position, arrays = read_checkpoint(self.folder.checkpoint)
        way_out = "Give the one that the run began with, or choose another --out."
        if position.data_fingerprint != self.data_fingerprint:
            raise DataError(f"The data is not that of the run in {self.folder.path}. {way_out}")
        if position.model_fingerprint != self.model_fingerprint:
            raise ModelError(f"The model is not that of the run in {self.folder.path}. {way_out}")
        if (fixed := position.fixed_weights) is not None and abs(fixed - self.fixed_weights) > 1e-3:
            raise ModelError(
                "The model's frozen weights or buffers are not those of the run in "
                f"{self.folder.path}. {way_out}"
            )
        moments = (arrays[name] for name in sorted(arrays) if name.startswith("moment"))
        state = State(
            round=position.round,
            aborted=position.aborted,
            steps=position.steps,
            rejected=position.rejected,
            clip=position.clip,
            controller=position.controller,
            spent=position.spent,
            scores=position.scores,
            best=position.best,
            correlation=_correlation(position, arrays) if "noise_key" in arrays else None,
            params=torch.tensor(arrays["params"]),
            moments=tuple(map(torch.tensor, moments)),
            invitations=arrays["invitations"],
        )
        kept = {n.removeprefix(FLEET): a for n, a in arrays.items() if n.startswith(FLEET)}
        return Saved(state, position.cost, kept)


def _sketch_of_fixed_weights(learner: Learner) -> float:
    """No checkpoint holds them. A hash would not do: another processor may round them otherwise."""
    module, travelling = learner.module, learner.layout.statistics
    frozen = [p for p in module.parameters() if not p.requires_grad]
    constant = [b for name, b in module.named_buffers() if name not in travelling]
    values = (t.detach().double().nan_to_num(0, 0, 0) for t in (*frozen, *constant))
    return sum(float(t.sum() / (t.norm() or 1)) for t in values)


def _correlation(position: Position, arrays: Arrays) -> Correlation:
    return Correlation(
        position=position.noise_position,
        key=arrays["noise_key"].tobytes(),
        next_allowed=arrays["next_allowed"],
        buffers=torch.tensor(arrays["noise_buffers"]) if "noise_buffers" in arrays else None,
    )


def seal_model(
    folder: RunFolder, ledger: Ledger, module: nn.Module, interface: Interface, rounds: int
) -> None:
    """Enter the model's hash in the ledger, then write the model with the ledger's new head."""
    serialized = safetensors.torch.save(_unshared(module.state_dict()))
    ledger.append(Sealed(rounds=rounds, model_hash=model_hash(serialized, interface)))
    head, rehearsal = ledger.chain.head, ledger.chain.opened.rehearsal
    write_atomically(folder.model, with_header(serialized, interface, head, rehearsal))


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tied weights are stored under each of their names, so that load_state_dict finds all."""
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in state.items()}
