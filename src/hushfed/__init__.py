"""Privacy-preserving federated learning on PyTorch. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from hushfed.errors import (
    DataError,
    HushfedError,
    InputError,
    ModelError,
    RunError,
    SpecError,
    advising_keywords,
)

if TYPE_CHECKING:
    from hushfed.data.federation import Federation
    from hushfed.deployment.client.api import join
    from hushfed.deployment.client.membership import withdraw
    from hushfed.deployment.coordinator.serving import serve
    from hushfed.leakage.api import audit
    from hushfed.privacy.mechanism import Release
    from hushfed.report.publishing import publish
    from hushfed.rounds.algorithm import Algorithm, Client, Query
    from hushfed.runs.verification import verify
    from hushfed.simulation.api import plan, predict, simulate
    from hushfed.spec.loading import load_spec
    from hushfed.spec.schema import Spec
    from hushfed.studies.api import compare, sweep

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
    "compare",
    "join",
    "load_spec",
    "plan",
    "predict",
    "publish",
    "serve",
    "simulate",
    "sweep",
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
    "compare": "hushfed.studies.api",
    "join": "hushfed.deployment.client.api",
    "load_spec": "hushfed.spec.loading",
    "plan": "hushfed.simulation.api",
    "predict": "hushfed.simulation.api",
    "publish": "hushfed.report.publishing",
    "serve": "hushfed.deployment.coordinator.serving",
    "simulate": "hushfed.simulation.api",
    "sweep": "hushfed.studies.api",
    "verify": "hushfed.runs.verification",
    "withdraw": "hushfed.deployment.client.membership",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'hushfed' has no attribute {name!r}")
        found = getattr(import_module(_HOMES[name]), name)
        return globals().setdefault(name, advising_keywords(found) if name.islower() else found)

    def __dir__() -> list[str]:
        return __all__
