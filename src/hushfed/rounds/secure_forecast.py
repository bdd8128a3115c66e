"""What secure aggregation withstands and costs in a round of the planned size."""

from dataclasses import replace

from hushfed.privacy.hiding import Hiding, SecureFigures
from hushfed.rounds.plan import Plan
from hushfed.rounds.secure import encoding_of
from hushfed.secagg.encoding import PrecisionError
from hushfed.secagg.group import SumConfig
from hushfed.secagg.groups import policy_of
from hushfed.secagg.messages import KEY_BYTES, Invite
from hushfed.secagg.sizing import size_group
from hushfed.secagg.twin import client_traffic
from hushfed.spec.facts import Facts
from hushfed.spec.rules import refuse


def secure_figures(
    plan: Plan, parameters: int | None, rounds_down: bool = False
) -> SecureFigures | None:
    """Refuses words that are too narrow. Without `parameters`, their figures are left out.

    `rounds_down` is for a run that began in format 1, whose first rounds withstood less.
    """
    if (hiding := Hiding.of(plan.spec)) is None:
        return None
    policy = replace(policy_of(plan.spec, plan.population), rounds_down=rounds_down)
    sizing = size_group(clients := plan.group_size, policy)
    assert sizing
    bits = step = sent = received = None
    if parameters is not None:
        try:
            encoding = encoding_of(plan, plan.mechanism.bound, parameters)
        except PrecisionError:
            refuse(plan.spec, Facts(words_fit=False, given_data=True, clients=plan.population))
            raise
        config = SumConfig(policy=policy, shape=encoding.shape, run="", round=1, context=b"")
        phases = client_traffic(config, Invite(0, tuple(range(clients)), bytes(KEY_BYTES))).values()
        bits, step = encoding.shape.bits, 1 / encoding.scale
        sent, received = sum(p.up for p in phases), sum(p.down for p in phases)
    return SecureFigures(
        max_dropout=hiding.max_dropout,
        max_corrupt=hiding.max_corrupt,
        signed=hiding.signed,
        masks=hiding.masks,
        rounds_down=rounds_down,
        clients=clients,
        neighbours=sizing.neighbours,
        threshold=sizing.threshold,
        corrupt=sizing.corrupt,
        dropouts=sizing.dropouts,
        bits=bits,
        step=step,
        client_bytes_up=sent,
        client_bytes_down=received,
    )
