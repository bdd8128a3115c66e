"""The rows of the table of refusals on the data."""

from hushfed.spec.facts import Rule

DATA_SOURCE_RULES: tuple[Rule, ...] = (
    Rule(
        code="one-test-set",
        applies=lambda spec, _: spec.data.test_path and spec.data.holdout,
        why="data.test_path and data.holdout each give the test data.",
        fix="Remove one of them.",
    ),
    Rule(
        code="holdout-needs-time",
        applies=lambda spec, _: spec.data.holdout_by == "time" and not spec.data.time,
        why='data.holdout_by = "time" needs to know when each row was recorded.',
        fix="Set data.time to that column.",
    ),
    Rule(
        code="clients-or-partition",
        applies=lambda spec, _: spec.data.client and spec.data.partition,
        why="data.client names the real clients, and [data.partition] makes clients up.",
        fix="Remove one of them.",
    ),
    Rule(
        code="repeat-leaks-holdout",
        applies=lambda spec, _: (
            spec.data.holdout and spec.data.partition and spec.data.partition.repeat
        ),
        why="With data.partition.repeat, held-out rows would also be trained on.",
        fix="Give the test data as data.test_path, and remove data.holdout.",
    ),
    Rule(
        code="dirichlet-has-no-size",
        applies=lambda spec, _: (
            (partition := spec.data.partition)
            and partition.scheme == "dirichlet"
            and (partition.examples or partition.repeat)
        ),
        why="A Dirichlet partition uses every row once, and draws its clients' sizes at random.",
        fix="Remove data.partition.examples and data.partition.repeat.",
    ),
    Rule(
        code="repeat-needs-size",
        applies=lambda spec, _: (
            (partition := spec.data.partition) and partition.repeat and not partition.examples
        ),
        why="data.partition.repeat needs to know how many rows a client gets.",
        fix="Set data.partition.examples.",
    ),
    Rule(
        code="window-needs-time",
        applies=lambda spec, _: spec.data.window and not spec.data.time,
        why="[data.window] needs to know when each reading was taken.",
        fix="Set data.time to that column.",
    ),
    Rule(
        code="window-needs-real-clients",
        applies=lambda spec, _: spec.data.window and spec.data.partition,
        why="[data.partition] would give overlapping windows to different clients.",
        fix="Name the real clients with data.client, and remove [data.partition].",
    ),
    Rule(
        code="window-needs-ranges",
        applies=lambda spec, _: spec.data.window and spec.reads_cells,
        why='Private scaling, statistics and model.kind = "auto" or "trees" take flat rows, and '
        "[data.window] makes windows.",
        fix='Remove [data.window]; or remove data.encoding.scale, and set model.kind = "forecast" '
        'or "seq2point".',
    ),
    Rule(
        code="forecast-needs-horizon",
        applies=lambda spec, _: (
            not spec.data.horizon
            and (
                spec.model.kind == "forecast"
                or (spec.data.window and spec.data.window.period)
                or (spec.data.encoding and spec.data.encoding.scale == "level")
            )
        ),
        why='model.kind = "forecast", data.window.period and data.encoding.scale = "level" are '
        "for a forecast, and the spec does not say how far ahead.",
        fix="Set data.window.horizon, or remove them.",
    ),
    Rule(
        code="forecast-is-of-amounts",
        applies=lambda spec, _: (
            spec.data.horizon
            and (
                spec.data.task == "classification"
                or spec.model.loss in ("cross_entropy", "multi_label", "poisson")
            )
        ),
        why="data.window.horizon forecasts a continuous amount, and cannot forecast classes or "
        "counts.",
        fix='Set data.task = "regression" and remove model.loss, or remove data.window.horizon.',
    ),
    Rule(
        code="period-fits-the-window",
        applies=lambda spec, _: (
            (window := spec.data.window) and (window.period or 0) > window.length
        ),
        why="A window of {spec.data.window.length} readings holds no whole data.window.period.",
        fix="Raise data.window.length, or lower data.window.period.",
    ),
    Rule(
        code="numeric-needs-scale",
        applies=lambda spec, _: (
            spec.data.encoding and spec.data.encoding.numeric and not spec.reads_cells
        ),
        why="The columns in data.encoding.numeric have no range to be scaled by.",
        fix='Set data.encoding.scale = "private", or move them to data.encoding.ranges.',
    ),
    Rule(
        code="statistics-has-no-target",
        applies=lambda spec, _: spec.data.task == "statistics" and spec.data.target,
        why='data.task = "statistics" describes the features and predicts nothing.',
        fix="Remove data.target. To describe that column too, list it in data.features.",
    ),
    Rule(
        code="example-windows-overlap",
        applies=lambda spec, _: (
            (window := spec.data.window)
            and window.stride < window.span
            and spec.privacy
            and spec.privacy.unit == "example"
        ),
        why='privacy.unit = "example" protects one window, and a reading lies in many.',
        fix="Set data.window.stride to data.window.length plus any horizon, or privacy.unit = "
        '"client".',
    ),
    Rule(
        code="persons-at-a-site-are-whole",
        applies=lambda spec, _: (
            spec.privacy
            and spec.privacy.unit == "person-at-site"
            and (spec.data.window or (spec.data.holdout and spec.data.holdout_by == "time"))
        ),
        why="Windows and a holdout by time follow a client's rows in order, and so would let one "
        "person's rows decide what is done with another's.",
        fix='Remove [data.window] and set data.holdout_by = "rows", which holds whole persons out; '
        "or make each person a client, with data.client.",
    ),
)

DATA_RULES: tuple[Rule, ...] = (
    Rule(
        code="example-held-out-by-time",
        applies=lambda spec, facts: (
            spec.data.holdout
            and spec.data.holdout_by == "time"
            and spec.privacy
            and spec.privacy.unit == "example"
            and not facts.resumes_format_1
        ),
        why='With privacy.unit = "example" and data.holdout_by = "time", one row\'s time would '
        "decide whether another row trains.",
        fix='Set data.holdout_by = "rows", or give the latest rows as data.test_path.',
    ),
)
