"""Which rows may decide how a cell is read, where the spec does not say."""

from typing import Literal

from hushfed.spec.schema import Spec

Scope = Literal["file", "client", "row"]


def scope_of(spec: Spec) -> Scope:
    """Under [privacy], never those of another privacy unit."""
    if spec.privacy is None:
        return "file"
    return "row" if spec.privacy.unit == "example" or spec.data.partition else "client"
