"""What a run trains, as far as its coordinator knows. No client's rows are here."""

from dataclasses import dataclass

from hushfed.data.clients import HeldOut
from hushfed.learning.learner import Learner
from hushfed.learning.usercode import UserCode
from hushfed.rounds.plan import Plan
from hushfed.runs.lineage import Start
from hushfed.runs.model_file import Interface
from hushfed.runs.summary import Clients


@dataclass(frozen=True, kw_only=True)
class Subject:
    plan: Plan
    learner: Learner
    interface: Interface
    code: dict[str, UserCode]
    start: Start | None
    test: HeldOut | None
    clients: Clients
    data_fingerprint: int  # A run is resumed only where this is unchanged.
    engine: str
    engine_reason: str
    notes: tuple[str, ...]
    real: bool = False  # Under a claim, real clients' exact statistics are stored nowhere.
