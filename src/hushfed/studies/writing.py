"""A finished search's files."""

from typing import Any

import msgspec
import polars as pl
from msgspec.structs import replace

from hushfed.data.writers import table_bytes
from hushfed.runs.folder import write_atomically
from hushfed.spec.loading import dump_spec
from hushfed.spec.schema import Spec
from hushfed.studies.folder import SweepFolder
from hushfed.studies.grid import value_text
from hushfed.studies.results import Results

BEST_HEADER = """\
# The best point of a search. It was chosen by exact scores on the training data,
# so a run's ε does not cover these settings.
"""


def write_results(folder: SweepFolder, results: Results, best: Spec) -> None:
    """A file that is there already stays, since the user may have edited it."""
    files = {folder.table: table_bytes(_table(results), folder.table)}
    if results.best is not None:
        files[folder.best] = (BEST_HEADER + dump_spec(replace(best, tuned_on_data=True))).encode()
    files[folder.record] = msgspec.json.format(msgspec.json.encode(results)) + b"\n"
    for path, content in files.items():
        if not path.exists():
            write_atomically(path, content)


def _table(results: Results) -> pl.DataFrame:
    rows = results.rows
    columns: dict[str, list[Any]] = {"rank": list(range(1, len(rows) + 1))}
    columns |= {key: [value_text(row.settings[key]) for row in rows] for key in results.grid}
    columns["diverged"] = [row.diverged for row in rows]
    for name in results.metrics:
        columns[name] = [row.mean.get(name) for row in rows]
        columns[f"{name}_deviation"] = [row.deviation.get(name) for row in rows]
    if results.privacy:
        columns["epsilon_one_run"] = [row.epsilon for row in rows]
    return pl.DataFrame(columns)
