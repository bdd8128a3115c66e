"""Rows that a spreadsheet adds to the data: totals, and a header that is repeated."""

import polars as pl

from hushfed.data.cells import ONE_WORD, SUMMARY
from hushfed.data.table import Table
from hushfed.errors import DataError

CHECKED_COLUMNS = 32
ROUNDING = 0.01


def leave_out_summaries(table: Table) -> None:
    """Unless `data.totals` says otherwise, a row that is called a total goes only if most of its
    numbers are those of the rows above, within the table's scope.
    """
    slots = [str(slot) for slot in range(len(table.headers))]
    first = pl.coalesce(slots)
    client = table.options.client
    labels = [first, *([table.raw(client)] if client and table.has(client) else [])]
    named = pl.any_horizontal(label.str.contains(SUMMARY) for label in labels).fill_null(False)
    titled = [(slot, name) for slot, name in zip(slots, table.headers, strict=True) if name]
    alike = [pl.col(slot).eq_missing(name) for slot, name in titled[:CHECKED_COLUMNS]]
    # In a folder, the client's column may hold a file's name.
    repeated = pl.sum_horizontal(alike) >= max(2, len(alike) - table.by_file)
    totals, headers = table.collect(table.frame.select(a=named.any(), b=repeated.any())).row(0)
    if headers:
        _leave_out(table, repeated, "that repeat the header")
    if not totals or table.totals == "keep":
        return
    if table.totals == "drop":
        _leave_out(table, named, "that are called totals")
        return
    part, alone = table.group(table.scope), _belongs_to_nobody(table, first)
    numbers = {slot: table.parsed(pl.col(slot)) for slot in slots[:CHECKED_COLUMNS]}
    rows = table.collect(
        table.frame.select("row", named=named, part=part, first=first, alone=alone, **numbers)
    )
    rows = rows.with_columns(run=pl.col("named").cum_sum().shift(fill_value=0).over("part"))
    sums = pl.sum_horizontal(map(_sums_up, numbers))
    filled = pl.sum_horizontal(pl.col(slot) != 0 for slot in numbers)
    last = pl.col("row") == pl.col("row").max().over("part")
    rows = rows.select("row", "named", "first", "alone", sure=2 * sums > filled, last=last)
    rows = rows.filter("named")
    for row, word in rows.filter("alone", sure=False).select("row", "first").head(1).rows():
        raise DataError(
            f"{table.row_name(row)} begins with {word!r} and may sum up other rows. Under "
            '[privacy] no other unit\'s rows may settle that. Set data.totals = "drop" or "keep".'
        )
    table.totals = "drop" if rows["sure"].all() else None if rows["sure"].any() else "keep"
    for row, word in rows.filter("last", sure=False).select("row", "first").head(1).rows():
        table.notes.append(
            f"{table.row_name(row)} begins with {word!r}, does not add up, and counts as data. "
            "If it sums up others, remove it."
        )
    if len(sure := rows.filter("sure")["row"]):
        _leave_out(table, pl.col("row").is_in(sure.to_list()), "that sum up others")


def _belongs_to_nobody(table: Table, first: pl.Expr) -> pl.Expr:
    """Whether a row that is called a total could only be checked against other units' rows."""
    if table.scope == "file":
        return pl.lit(False)
    alone = first.str.contains(ONE_WORD) if table.scope == "row" else pl.lit(False)
    if (client := table.options.client) and table.has(client):
        whose = table.raw(client)
        only_row = pl.len().over(table.group(table.scope)) == 1
        alone |= whose.is_null() | whose.str.contains(ONE_WORD)
        alone |= only_row & whose.str.contains(SUMMARY)
    return alone


def _sums_up(slot: str) -> pl.Expr:
    """Whether a cell is the sum or mean of its part's rows, or of those since the last total."""
    value = pl.col(slot)
    data = pl.when(~pl.col("named")).then(value)
    return (value != 0) & pl.any_horizontal(
        (value - figure.over(rows)).abs() <= ROUNDING * value.abs()
        for figure in (data.sum(), data.mean())
        for rows in (["part"], ["part", "run"])
    )


def _leave_out(table: Table, rows: pl.Expr, which: str) -> None:
    before, (row, _) = len(table), table.first(rows, rows.alias("_"))
    table.keep(~rows)
    count = before - len(table)
    table.notes.append(f"{table.row_name(row)}: left out rows {which} ({count:,} in all).")
