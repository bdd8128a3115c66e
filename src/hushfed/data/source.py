"""What tables and arrays have in common: labelled rows that can be encoded."""

from collections.abc import Sequence
from typing import Literal, Protocol

from hushfed.data.clients import Array, Codes, Groups
from hushfed.data.rows import Rows
from hushfed.data.windows import Windows
from hushfed.spec.schema import Encoding, Label, Spec, Task

NO_SEGMENT = "(none)"


class Source(Protocol):
    """The rows of one file that have a target. Reading them may add to `notes`."""

    name: str
    notes: list[str]

    def __len__(self) -> int: ...

    def client(self) -> Codes | None: ...

    def owner(self, role: str) -> Codes | None:
        """Each row's person or account, where the data has them."""

    def segment(self) -> Codes | None: ...

    def time(self) -> Array:
        """A number for each row that puts the rows in time order."""

    def evident_task(self) -> Task | None:
        """The task, where the targets leave no doubt."""

    def classes(self) -> Sequence[Label]:
        """The distinct targets."""

    def describe(
        self, stated: Encoding, training: Groups, scale_target: bool, as_cells: bool
    ) -> Encoding:
        """`stated`, with the ranges and categories that it lacks taken from the training rows."""

    def features(self, encoding: Encoding) -> Rows | Windows:
        """An array, unless they are too large for memory."""

    def cells(self, encoding: Encoding) -> Array:
        """The inputs in cell form, with no segment marked yet."""

    def targets(self, encoding: Encoding) -> Array:
        """Class numbers if the encoding has classes, and else values as the model sees them."""


def dropped_note(name: str, rows: int, lacking: str) -> str:
    return f"{name}: dropped {rows:,} {'row' if rows == 1 else 'rows'} without a {lacking}."


def shared_note(name: str, clients: int, rows: int, client: str) -> str:
    return f"{name} has rows of {clients:,} clients. Only the {rows:,} of {client!r} are used."


# "format 1" is as "file", for a run that began when a slip in a label made another label.
Scope = Literal["file", "client", "row", "format 1"]


def scope_of(spec: Spec) -> Scope:
    """Under [privacy], never those of another privacy unit."""
    if spec.privacy is None:
        return "file"
    return "row" if spec.privacy.is_within_clients or spec.data.partition else "client"
