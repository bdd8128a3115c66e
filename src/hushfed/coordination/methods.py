"""The built-in methods on tables, put together for one run: its stages, its model, its figures."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hushfed.algorithms.scaled_rows import SCALE, packed_scale, unpacked_scale
from hushfed.algorithms.tables import settings, trees
from hushfed.algorithms.tables.answers import Arrays
from hushfed.algorithms.tables.boosting import Boosting, Settings
from hushfed.algorithms.tables.evaluation import (
    REACH,
    AfterConstant,
    ClassifierEvaluation,
    Evaluation,
    RegressorEvaluation,
)
from hushfed.algorithms.tables.method import NoisedSum, OnTables, cells_of, split
from hushfed.algorithms.tables.power import power_of, units_each
from hushfed.algorithms.tables.scaling import Scaling
from hushfed.algorithms.tables.statistics import Statistics
from hushfed.data.clients import Array, Block
from hushfed.data.standard_form import ColumnScale, Scale, scale_from_ranges, standard_block
from hushfed.learning.learner import Learner
from hushfed.learning.metrics import label_text
from hushfed.learning.scores import row_outputs
from hushfed.rounds.algorithm import PARAMS, State
from hushfed.rounds.plan import Plan
from hushfed.runs.folder import FORMAT
from hushfed.spec.schema import Encoding

LOCATED = ("edges", "shares", "whole", "found")


@dataclass(frozen=True)
class Methods:
    plan: Plan
    learner: Learner
    scaled: Arrays | None = None  # The scale stage's last state, once it has run.

    def scale_stage(self) -> OnTables:
        return OnTables(lambda _: self._scaling, {}, stands_for=self._stands_for)

    def own_rounds(self) -> OnTables:
        """Of a run that boosts trees or gives statistics."""
        if self.plan.spec.task_is_statistics:
            located = {name: self._state[name] for name in LOCATED}
            return OnTables(self._statistics, located, stands_for=self._stands_for)
        scale = self._scaling.scale(self._state)
        planned = settings.boosting_settings(self.plan.spec, self._training_power())
        return OnTables(
            lambda given: Boosting(given, Settings.of(given["settings"])),
            scale | {"settings": planned.as_array()},
            stands_for=self._stands_for,
        )

    def evaluation_stage(self, server: State | None = None, scale: Scale = ()) -> OnTables:
        """Of the model in `server`. A client needs none, since it is sent with each query."""
        if self.plan.spec.boosts_trees:
            given = self.model(server).arrays if server else {}
            return OnTables(self._evaluation, given, _tree_outputs)
        given = {PARAMS: server[PARAMS].double().numpy()} if server else {}
        given |= {SCALE: packed_scale(scale).numpy()} if scale else {}
        return OnTables(lambda g: AfterConstant(self._evaluation(g)), given, self._network_outputs)

    def network_scale(self) -> Scale:
        """The spec's ranges, and the private scale for each column that has none."""
        stated, found = scale_from_ranges(self._encoding), self._scaling.scale(self._state)
        columns = [*range(len(stated) - 1), -1]
        return tuple(
            ColumnScale(
                *(float(found[name][column]) for name in ("centre", "scale", "low", "high"))
            )
            if self._scaling.zoom.weights[column]
            else given
            for column, given in zip(columns, stated, strict=True)
        )

    def model(self, server: State) -> trees.Trees:
        own, given = split(server)
        return trees.Trees(own | given)

    def statistics(self, server: State) -> dict[str, Any]:
        """As statistics.json has them."""
        (own, given), encoding = split(server), self._encoding
        method = self._statistics(given)

        def columns(segment: int | None) -> dict[str, Any]:
            described = (
                method.describe(own, segment) if "counts" in own else [{}] * len(encoding.columns)
            )
            for name, figures in zip(encoding.columns, described, strict=True):
                if "shares" in figures:
                    listed = list(map(label_text, encoding.categories[name]))
                    other = next(n for n in ("other", "(other)", "") if n not in listed)
                    figures["shares"] = dict(zip([*listed, other], figures["shares"], strict=True))
            return dict(zip(encoding.columns, described, strict=True))

        by_segment = self._by_segment(method.segments, lambda place: {"columns": columns(place)})
        return {"format": FORMAT, "columns": columns(None), "segments": by_segment}

    def private_quality(self, server: State) -> dict[str, Any] | None:
        """From the evaluation stage's last state. None where the noise drowns it."""
        own, given = split(server)
        if "second" not in own:
            return None
        method = self._evaluation(given)
        method = AfterConstant(method).exact(own) if "constant" in own else method

        def figures(segment: int | None) -> dict[str, Any]:
            model, constant = method.quality(own, segment)
            return model and model | {"baseline": constant}

        if not (quality := figures(None)):
            return None
        if isinstance(method, ClassifierEvaluation):
            quality["calibration"] = {
                label_text((self._encoding.classes or ())[label]): [
                    {"low": low, "high": high, "observed": observed}
                    for low, high, observed in curve
                ]
                for label, curve in method.calibration(own).items()
            }
        return quality | {"segments": self._by_segment(method.segments, figures)}

    @property
    def _encoding(self) -> Encoding:
        return self.plan.spec.data.encoding or Encoding()

    @property
    def _stands_for(self) -> float:
        """Without privacy a site gives one mean, which is as exact as its many rows make it."""
        spec = self.plan.spec
        return 1.0 if spec.privacy else units_each(spec, self.plan.population)

    @cached_property
    def _scaling(self) -> Scaling:
        spec, population = self.plan.spec, self.plan.population
        return Scaling(
            settings.zoom_of(spec, population), settings.category_parts(spec, population)
        )

    @cached_property
    def _state(self) -> Arrays:
        """Before the scale stage has run, that of empty sums: it has the right sizes."""
        if self.scaled is not None:
            return self.scaled
        zoom = self._scaling.zoom
        anything = Scaling(replace(zoom, weights=(1.0,) * len(zoom.weights)))
        state = anything.start()
        for number in (1, 2)[: zoom.rounds]:  # The first round has sizes of its own.
            empty = np.zeros(anything.query(state).length)
            state = anything.update(state, NoisedSum(empty, 1.0, self.plan.population, number))
        return state | {"found": np.ones(len(zoom.weights), bool)}

    def _training_power(self) -> float:
        """From the noise that was calibrated, and the units that the scale stage expected."""
        spec, mechanism = self.plan.spec, self.plan.mechanism
        if spec.privacy is None:
            return power_of(spec, self.plan.population)
        cohort = mechanism.sampler.cohort
        units = float(self._state["cohort"]) if spec.privacy.is_within_clients else cohort
        return units * math.sqrt(spec.training.rounds) / mechanism.noise_on_sum(cohort)

    def _statistics(self, located: Arrays) -> Statistics:
        spec, population = self.plan.spec, self.plan.population
        detail = settings.statistics_detail(spec, population)
        return Statistics(
            located, settings.categories_of(spec), *detail, self._expected(population)
        )

    def _evaluation(self, given: Arrays) -> Evaluation:
        spec, classes = self.plan.spec, len(self._encoding.classes or ())
        segments = settings.evaluated_segments(spec, self.plan.population)
        units = self._expected(self.plan.of_stage("evaluate").population)
        if classes:
            shares = given["shares"][-1, :classes] if spec.boosts_trees else np.ones(classes)
            return ClassifierEvaluation(shares / shares.sum(), segments, units)
        if spec.boosts_trees:
            return RegressorEvaluation(given["centre"][-1], given["scale"][-1], segments, units)
        target = self._target(given)
        deviation = target.deviation / (REACH if self._encoding.target_range else 1)
        return RegressorEvaluation(target.centre, deviation, segments, units)

    def _expected(self, clients: int) -> float:
        """The units that a figure is about. How many are inside the clients is not known."""
        privacy = self.plan.spec.privacy
        return 1.0 if privacy and privacy.is_within_clients else clients * self._stands_for

    def _target(self, given: Arrays) -> ColumnScale:
        if self.plan.spec.reads_cells:
            return unpacked_scale(torch.from_numpy(given[SCALE]), self._encoding)[-1]
        return ColumnScale.of_range(self._encoding.target_range)

    def _network_outputs(self, given: Arrays, block: Block) -> tuple[Array, Array]:
        rows, target = block.groups.rows(), self._target(given)
        y, segments = block.y[rows].reshape(len(rows)), np.full(len(rows), -1)
        if self.plan.spec.reads_cells:
            scale = unpacked_scale(torch.from_numpy(given[SCALE]), self._encoding)
            segments, block = block.x[rows, -1], standard_block(block, self._encoding, scale)
        elif not self._encoding.classes:
            y = y.astype(np.float64) * target.deviation + target.centre
        params = torch.from_numpy(given[PARAMS]).to(self.learner.layout.dtype)
        outputs = row_outputs(self.learner, params, block)
        if not self._encoding.classes:
            outputs = outputs * target.deviation + target.centre
        return np.c_[outputs, y], segments

    def _by_segment(self, count: int, figures: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
        named = enumerate(map(label_text, self._encoding.segments[:count]))
        return {name: found for place, name in named if (found := figures(place))}


def _tree_outputs(given: Arrays, block: Block) -> tuple[Array, Array]:
    values, segments = cells_of(given, block)
    return np.c_[trees.outputs_of(given, values), values[:, -1]], segments
