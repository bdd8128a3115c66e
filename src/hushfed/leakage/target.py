"""What is audited: a spec's data and plan, with its first weights or a run's."""

import copy
from dataclasses import dataclass, replace

import torch
from msgspec.structs import replace as replace_key
from torch import Tensor, nn

from hushfed.coordination.setup import LocalSetup
from hushfed.coordination.warm_start import load_weights, require_same_encoding
from hushfed.data.federation import Federation
from hushfed.errors import InputError, ModelError, SpecError
from hushfed.leakage.client_path import ClientPath
from hushfed.learning.hooks import NO_HOOKS, Hooks
from hushfed.privacy.steering import AdaptiveClip
from hushfed.runs.checkpoint import read_checkpoint
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Parent, Sealed, read_chain
from hushfed.runs.lineage import Start
from hushfed.runs.model_file import read_model_record
from hushfed.runs.stored_spec import read_stored_spec, spec_hash
from hushfed.runs.summary import read_summary
from hushfed.simulation.population.outlook import fingerprint_of, populated
from hushfed.simulation.setup import set_up
from hushfed.simulation.unrecorded import scale_of
from hushfed.spec.loading import dump_spec
from hushfed.spec.schema import Spec


@dataclass(frozen=True, kw_only=True)
class Target:
    setup: LocalSetup  # With the first weights.
    path: ClientPath
    spec_hash: str
    rounds: int | None = None
    # A run's weights and rounds, only if this very spec and data made them.
    trained: tuple[Tensor, int] | None = None


def audited(
    spec: Spec,
    module: nn.Module | None,
    data: Federation | None,
    run: RunFolder | None,
    joins: bool,
    hooks: Hooks = NO_HOOKS,
) -> Target:
    """An audit that `joins` the run's own report must be of the run's own spec and data."""
    setup = set_up(spec, module, data, run if joins else None, hooks)
    spec, plan = setup.plan.spec, setup.plan
    fingerprint, interface = run and fingerprint_of(*populated(setup)), setup.interface
    if interface.scale:  # The attacks are on the rows as the network takes them.
        scale = read_model_record(run.model).interface.scale if run and run.model.exists() else ()
        fits = len(scale) == len(interface.scale)
        interface = replace_key(interface, scale=scale if fits else scale_of(setup))
        setup = setup.on_scaled_rows(interface.scale)
    learner = replace(setup.learner, module=copy.deepcopy(setup.learner.module))
    whole = replace(learner, layout=setup.choice.engine.learner.layout)
    if run is None:
        path = ClientPath(replace(setup, learner=learner, whole=whole))
        return Target(setup=setup, path=path, spec_hash=_hash(spec))
    stored, chain = read_stored_spec(run.spec), read_chain(run.ledger)
    position, arrays = read_checkpoint(run.checkpoint) if run.checkpoint.exists() else (None, {})
    changes = _changed_keys(stored, spec)
    # A real coordinator had no rows, so any that the audit is given are stand-ins.
    deployed = run.summary.exists() and read_summary(run.summary).deployment is not None
    if position and not deployed and position.data_fingerprint != fingerprint:
        changes.append("the rows")
    if joins and changes:
        raise SpecError(
            f"The run in {run.path} differs from this spec in {', '.join(changes)}, so the audit "
            "does not belong in its report. Choose another --out, and name the run as --run."
        )
    rounds = max((entry.rounds for entry in chain.entries if isinstance(entry, Sealed)), default=0)
    if not spec.trains_by_fedavg:  # Only its mechanism is audited, which needs no weights.
        if not changes and chain.opened.claim:
            setup = replace(setup, plan=plan.continuing(chain.opened.claim))
        own_hash = spec_hash(run.spec.read_bytes()) if joins else _hash(spec)
        return Target(setup=setup, path=ClientPath(setup), spec_hash=own_hash, rounds=rounds)
    named = replace_key(spec, model=replace_key(spec.model, init=str(run.path)))
    if run.model.exists():
        record = read_model_record(run.model)
        start = Start(
            parent=Parent(
                ledger_head=chain.head,
                model_hash=record.model_hash,
                generation=1,
                counted_population=False,
            ),
            inherited=None,
            model=run.model.read_bytes(),
            interface=record.interface,
            spec=stored,
        )
        require_same_encoding(start, named)
        load_weights(start, learner.module, interface, named)
    elif position is None:
        raise InputError(f"The run in {run.path} has no weights yet. Continue it with --resume.")
    if position and (position.round > rounds or not run.model.exists()):
        if len(arrays["server/params"]) != learner.layout.size or not {"model", "data"}.isdisjoint(
            changes
        ):
            raise ModelError(
                f"The checkpoint in {run.path} is of another [model] or [data]. Give the run's own."
            )
        learner.layout.write(learner.module, torch.tensor(arrays["server/params"]))
        rounds = position.round
    if not changes and chain.opened.claim:
        setup = replace(setup, plan=(plan := plan.continuing(chain.opened.claim)))
    if "mechanism/clip" in arrays:
        aggregation = replace_key(
            spec.aggregation, initial_clip=AdaptiveClip.of(arrays["mechanism/clip"]).value
        )
        plan = replace(plan, spec=replace_key(spec, aggregation=aggregation))
    path = ClientPath(replace(setup, plan=plan, learner=learner, whole=whole))
    return Target(
        setup=setup,
        path=path,
        spec_hash=spec_hash(run.spec.read_bytes()) if joins else _hash(spec),
        rounds=rounds,
        trained=None if changes or deployed else (learner.layout.read(learner.module), rounds),
    )


def _changed_keys(stored: Spec, spec: Spec) -> list[str]:
    """Top-level ones. Paths, the name, the count of rounds and [run] change no update."""
    data = replace_key(spec.data, path=stored.data.path, test_path=stored.data.test_path)
    training = replace_key(spec.training, rounds=stored.training.rounds)
    spec = replace_key(spec, data=data, training=training)
    keys = (key for key in Spec.__struct_fields__ if key not in ("name", "run"))
    same = _hash(stored)
    return [key for key in keys if _hash(replace_key(stored, **{key: getattr(spec, key)})) != same]


def _hash(spec: Spec) -> str:
    return spec_hash(dump_spec(spec).encode())
