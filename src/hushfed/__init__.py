"""Privacy-preserving federated learning on PyTorch. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from hushfed.errors import DataError, HushfedError, InputError, ModelError, RunError, SpecError

if TYPE_CHECKING:
    from hushfed.data.federation import Federation
    from hushfed.deployment.client.api import join
    from hushfed.deployment.client.membership import withdraw
    from hushfed.leakage.api import audit
    from hushfed.privacy.mechanism import Release
    from hushfed.rounds.algorithm import Algorithm, Client, Query
    from hushfed.runs.verification import verify
    from hushfed.simulation.api import plan, simulate
    from hushfed.spec.loading import load_spec
    from hushfed.spec.schema import Spec

__all__ = [
    "Algorithm",
    "Client",
    "DataError",
    "Federation",
    "HushfedError",
    "InputError",
    "ModelError",
    "Query",
    "Release",
    "RunError",
    "Spec",
    "SpecError",
    "audit",
    "join",
    "load_spec",
    "plan",
    "simulate",
    "verify",
    "withdraw",
]

# Imported on first use, so that `--help` and `verify` never wait for torch.
_HOMES = {
    "Algorithm": "hushfed.rounds.algorithm",
    "Client": "hushfed.rounds.algorithm",
    "Federation": "hushfed.data.federation",
    "Query": "hushfed.rounds.algorithm",
    "Release": "hushfed.privacy.mechanism",
    "Spec": "hushfed.spec.schema",
    "audit": "hushfed.leakage.api",
    "join": "hushfed.deployment.client.api",
    "load_spec": "hushfed.spec.loading",
    "plan": "hushfed.simulation.api",
    "simulate": "hushfed.simulation.api",
    "verify": "hushfed.runs.verification",
    "withdraw": "hushfed.deployment.client.membership",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'hushfed' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
