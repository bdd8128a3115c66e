"""Earlier checkpoints of a run, and going back to one. The ledger only ever goes forward.

They hold the algorithm's state alone. The noise, the counts of turns and the charges go on from
where they are, so what follows is a run whose server chose to discard some releases.
"""

import math
import os
from contextlib import closing
from pathlib import Path

from hushfed.errors import InputError, RunError
from hushfed.runs.checkpoint import SERVER, Arrays, Position, read_checkpoint, write_checkpoint
from hushfed.runs.folder import RunFolder
from hushfed.runs.ledger import Chain, Ledger, Rewound, read_chain

SERVED_DEFAULT = 8


def earlier_rounds(folder: RunFolder) -> list[int]:
    """Those after which a checkpoint was kept, in rising order."""
    numbers = (
        path.stem.removeprefix("round-") for path in folder.earlier.glob("round-*.safetensors")
    )
    return sorted(int(number) for number in numbers if number.isdecimal())


def keep(folder: RunFolder, position: Position, arrays: Arrays, most: int) -> None:
    """At most `most` stay: the first, the latest, and others whose gaps grow with their age."""
    rounds = earlier_rounds(folder)
    if position.round not in rounds:
        folder.earlier.mkdir(exist_ok=True)
        server = {name: array for name, array in arrays.items() if name.startswith(SERVER)}
        write_checkpoint(_path(folder, position.round), position, server)
        rounds = sorted([*rounds, position.round])

    def gap_for_its_age(place: int) -> float:
        before = rounds[place - 1]
        return (rounds[place + 1] - before) / math.pow(rounds[-1] - before - 1, 0.8)

    while len(rounds) > most:
        place = min(range(1, len(rounds) - 1), key=gap_for_its_age, default=0)
        _path(folder, rounds.pop(place)).unlink()


def read_earlier(folder: RunFolder, chain: Chain, number: int) -> tuple[Position, Arrays]:
    path = _path(folder, number)
    try:
        position, arrays = read_checkpoint(path)
    except RunError:
        position = None
    if position is None or position.round != number or position.ledger_head not in chain.hashes:
        raise RunError(
            f"{path} is missing, damaged or another run's. Restore it, or choose another round "
            "with `hushfed rewind`."
        )
    return position, arrays


def rewind(path: str | os.PathLike[str], number: int) -> None:
    """Enter the choice in the ledger. The run carries it out when it is resumed."""
    folder = RunFolder.existing(path)
    if not folder.ledger.exists() or folder.is_published or not earlier_rounds(folder):
        raise InputError(
            f"{path} has no earlier checkpoints. `serve` keeps them, and so does `simulate` with "
            "run.keep_checkpoints."
        )
    with closing(Ledger(folder.ledger)) as ledger:
        if number not in (rounds := earlier_rounds(folder)):
            raise InputError(
                f"No checkpoint of round {number} was kept. "
                f"Choose one of {', '.join(map(str, rounds))}."
            )
        read_earlier(folder, ledger.chain, number)
        ledger.append(Rewound(to=number))


def was_just_rewound(folder: RunFolder) -> bool:
    """Whether it has not been resumed since."""
    return isinstance(read_chain(folder.ledger).entries[-1], Rewound)


def _path(folder: RunFolder, number: int) -> Path:
    return folder.earlier / f"round-{number}.safetensors"
