"""Terms that were pinned under protocol 1, and what they are today."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hushfed.coordination.client_view import needed
from hushfed.deployment.protocol.terms import START, Terms
from hushfed.deployment.protocol.wire import Listed
from hushfed.privacy.claim import Claim
from hushfed.runs.folder import digest
from hushfed.runs.ledger import RunFormat
from hushfed.spec.schema import Spec


class PinnedTerms(Struct, frozen=True, kw_only=True):
    run_format: RunFormat = 1
    spec: Spec
    claim: Claim | None
    noise_seed: int | None
    layout: str
    code: dict[str, str]
    start: str | None

    def upgraded(self, model: Terms) -> Terms:
        """They knew tensors and starting model by their hashes, which `model`'s must have."""
        names, shapes = (tuple(getattr(t, key) for t in model.tensors) for key in ("name", "shape"))
        kinds = ", ".join(sorted({f"torch.{tensor.type}" for tensor in model.tensors}))
        same_layout = digest(f"({names!r}, {shapes!r}, {kinds})".encode()) == self.layout
        start = model.file(START)
        same_start = (start and start.sha256) == self.start
        return replace(
            model,
            run_format=self.run_format,
            spec=needed(self.spec),
            claim=self.claim,
            noise_seed=self.noise_seed,
            code=self.code,
            tensors=model.tensors if same_layout else (),
            files=model.files if same_start else (Listed(START, self.start or "", 0),),
        )


def pinned_in_format_1(text: bytes) -> PinnedTerms | None:
    try:
        return msgspec.json.decode(text, type=PinnedTerms)
    except (ValueError, msgspec.DecodeError):
        return None
