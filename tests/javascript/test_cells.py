"""Both clients read a cell that was typed by hand to the same number."""

import numpy as np
import polars as pl
from javascript.mixed import RANGES, Mixed
from visits import visits

LINEAR = RANGES | {"model.kind": "linear", "training.batch_size": 16}


def test_slips_and_error_cells(tmp_path):
    table = visits(120, sites=3).with_columns(
        ward=pl.Series(["Women's", "Women\u2019s.", "day\u2013care\u200b", "St.", "st", "x"] * 20),
        grade=pl.Series(["1", "2.", "-", "#NULL!", "\uff12", "7", "1.0", "."] * 15),
        blood=pl.Series(["0.002", "\uff10\uff0e\uff10\uff101", "#DIV/0!", "0.009"] * 30),
    )
    categories = {"ward": ["Women's", "day-care", "St.", "St"], "grade": [1, 2]}
    settings = {"data.features": ["blood", *categories], "data.encoding.categories": categories}
    settings |= {"data.encoding.scale": "private", "data.encoding.numeric": ["blood"]}
    rig = Mixed(tmp_path, None, settings | {"scaling.rounds": 1}, table=table)
    rig.assert_as_simulated(rig.together())


def test_a_spreadsheets_serial_numbers(tmp_path):
    hours = np.tile(np.arange(60), 3)
    table = visits(len(hours), sites=1).with_columns(
        site=np.repeat([0, 1, 2], len(hours) // 3), time=(45302 + hours / 24).round(8)
    )
    series = {"data.time": "time", "data.time_format": "spreadsheet"}
    series |= {"data.window": {"length": 12, "horizon": 4, "period": 6, "step": 3600}}
    rig = Mixed(tmp_path, "cost", LINEAR | series | {"data.encoding.scale": "level"}, table=table)
    rig.assert_as_simulated(rig.together())
