"""receipt.json: the heads of a run's ledger that one client was shown."""

from pathlib import Path

from msgspec import Struct

from hushfed.errors import InputError, RunError
from hushfed.runs.folder import FORMAT, read_record
from hushfed.runs.ledger import Chain


class Receipt(Struct, frozen=True, kw_only=True):
    """With the ledger, it tells which rounds the client joined."""

    format: int = FORMAT
    name: str
    heads: tuple[str, ...]


def read_receipt(path: Path) -> Receipt:
    try:
        return read_record(path, Receipt)
    except RunError as error:
        raise InputError(f"{error} Give the receipt.json in a client's state folder.") from None


def receipt_problems(receipt: Receipt, chain: Chain) -> list[str]:
    if not receipt.heads:
        return ["The receipt is empty, so it shows nothing about this ledger."]
    if missing := set(receipt.heads) - set(chain.hashes):
        return [
            f"The ledger lacks {len(missing):,} of the {len(set(receipt.heads)):,} heads that the "
            f"client of {receipt.name!r} was shown: it was cut or rewritten, or is another run's."
        ]
    return []
