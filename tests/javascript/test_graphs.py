"""The client's training with the graphs in ONNX Runtime, beside the loop engine."""

import base64
import json

import msgspec
import numpy as np
from javascript.mixed import PACKAGE, node
from learning.exported_models import graphs_of, problem_of

from hushfed.learning.exported.graphs import FORWARD, STEP
from hushfed.learning.loop import LoopEngine
from hushfed.spec.schema import Training

SEED = 2**64 - 3  # The seeds of the steps wrap around.
ROUND = 3
OPTIMIZERS = [
    {"batch_size": 70, "schedule": "cosine", "rounds": 5, "warmup_rounds": 1},
    {"batch_size": "full", "local_epochs": 3, "momentum": 0.9, "weight_decay": 0.1, "proximal": 1},
    {"batch_size": 32, "optimizer": "adam", "lr": 0.01, "weight_decay": 0.1, "warmup_rounds": 3},
    {"batch_size": 32, "optimizer": "adamw", "lr": 0.01, "weight_decay": 0.5, "schedule": "linear"},
]
DROPOUT = [{"batch_size": 8, "local_epochs": 2}]
CASES = [("mlp", 150, OPTIMIZERS), ("masked attention", 19, DROPOUT)]


def test_each_optimizer_and_dropout_train_as_in_the_loop(tmp_path):
    cases, expected = [], []
    for name, rows, settings in CASES:
        problem = problem_of(name, sizes=[rows])
        learner, block = problem.learner, problem.block
        params, graphs = learner.layout.read(learner.module), graphs_of(problem, **settings[0])
        trainings = [Training(**{"lr": 0.1} | one) for one in settings]
        step, forward = (base64.b64encode(graphs[n].to_onnx()).decode() for n in (STEP, FORWARD))
        sizes = {"parameters": len(params), "inputWidth": block.x[0].size, "targetWidth": 1}
        rounds = [{"training": t, "round": ROUND, "seed": str(SEED)} for t in trainings]
        arrays = {"params": params, "x": block.x, "y": block.y}
        cases.append({"step": step, "forward": forward, "sizes": sizes, "rounds": rounds})
        cases[-1] |= {key: values.flatten().tolist() for key, values in arrays.items()}
        engines = (LoopEngine(learner, training.in_round(ROUND)) for training in trainings)
        changes = [e.train(params, block, np.uint64([SEED])).matrix()[0] for e in engines]
        expected.append((np.stack(changes), learner.outputs_of(params, block.x).flatten()))

    given, results = tmp_path / "cases.json", tmp_path / "results.json"
    given.write_bytes(msgspec.json.encode(cases))
    node("build.js", "--tests", cwd=PACKAGE)
    node(PACKAGE / "build/graph/driver.js", given, results)
    for found, (changes, outputs) in zip(json.loads(results.read_text()), expected, strict=True):
        assert np.abs(changes).max(1).min() > 0.005
        np.testing.assert_allclose(found["changes"], changes, atol=1e-5)
        np.testing.assert_allclose(found["predictions"], outputs, atol=1e-5)
