"""A plan's or a summary's `population`, as labelled lines for a person."""

from collections.abc import Iterator, Mapping
from typing import Any

from hushfed.report.wording import (
    CAUSES,
    count,
    figure,
    headline_of,
    headline_quality,
    is_worse_than_luck,
)


def population_lines(population: Mapping[str, Any] | None) -> Iterator[tuple[str, str]]:
    if population is None:
        return
    if clock := population["clock"]:
        steps = ("invited", "participating", "completing", "included")
        funnel = ", ".join(f"{population[step]:,} {step}" for step in steps)
        lost = ", ".join(f"{n:,} {CAUSES[cause]}" for cause, n in clock["lost"].items() if n)
        rounds = f" in {count(population['rounds'], 'round')}" if "rounds" in population else ""
        if population["included"] == population["invited"]:
            yield "Turnout", f"all {population['invited']:,} invitations{rounds} led to an update"
        else:
            yield "Turnout", f"{funnel}{rounds}; lost: {lost or 'none'}"
        times = ", ".join(f"{p} {figure('', s)} s" for p, s in clock["round_seconds"].items())
        takes = "fills in" if population.get("turns") else "takes"
        yield (
            "Clock",
            f"a round {takes} {times}; {figure('', clock['hours'])} simulated hours in all",
        )
        if energy := population["modelled_watt_hours"]:
            share = population["modelled_battery_share"]
            battery = f"; {100 * share:.2g}% of a battery for each round joined" if share else ""
            yield "Energy", f"{figure('', energy)} Wh in all{battery} (modelled, not measured)"
        if round(bias := population["bias"] or 0, 3):
            yield "Bias", f"{bias:.1%} of the included updates should have come from other segments"
    if turns := population.get("turns"):
        yield (
            "Turns",
            (
                f"the busiest tenth of the units had {turns['busiest_tenth']:.0%} of the turns; "
                f"a unit had {turns['mean']:.3g} on average and at most {turns['most']:,}, and "
                f"{turns['never']:,} of {turns['units']:,} had none"
            ),
        )
    if (
        (worst := population.get("worst_tenth"))
        and worst["of"] > 1
        and is_worse_than_luck(population)
    ):
        clients = f"{worst['clients']:,} of {count(worst['of'], 'tested client')}"
        luck = figure(headline_of(worst), population.get("worst_tenth_by_luck"))
        yield "Worst", f"{headline_quality(worst)} for the worst {clients}; luck alone gives {luck}"
    if drift := population.get("drift"):
        mean, most = figure("", drift["mean"]), figure("", drift["most"])
        yield "Drift", f"a client's optimum is {mean} from the global one, and at most {most}"
