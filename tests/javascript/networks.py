"""A dense, a convolutional, a recurrent and an attention model, in a run of mixed clients."""

import numpy as np
import polars as pl
from deployment.rig import weights
from javascript.mixed import CENTRAL, RANGES, Mixed
from visits import visits

import hushfed

CODE = """
from torch import nn

class Recurrent(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.lstm, self.head = nn.LSTM(input_shape[0], 6, batch_first=True), nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(self.lstm(x.mT)[0][:, -1])

class Attention(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.lift, self.head = nn.Linear(input_shape[0], 8), nn.Linear(8, outputs)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, 0.1, batch_first=True)

    def forward(self, x):
        return self.head(self.encoder(self.lift(x.mT)).mean(1))
"""
TRAINING = {"training.batch_size": 16, "training.lr": 0.1, "aggregation.clip": 0.3}
WINDOWS = RANGES | {"data.time": "time", "data.window.length": 6}
NETWORKS = {
    "dense": ("level", CENTRAL | {"model.hidden": [7], "scaling.rounds": 1}),
    "convolutional": (
        "stay",
        WINDOWS | {"model.kind": "seq2point", "model.hidden": [5], "data.window.length": 15},
    ),
    "recurrent": ("level", WINDOWS | {"model.factory": "Recurrent", "training.momentum": 0.5}),
    "attention": ("level", WINDOWS | CENTRAL | {"model.factory": "Attention"}),
}


class OnNetwork(Mixed):
    """Only the Python client has the model's code."""

    def __init__(self, root, name, clients=2, settings=None):
        target, own = NETWORKS[name]
        self.code = []
        if factory := own.get("model.factory"):
            self.code.append(root / "models.py")
            self.code[0].write_text(CODE)
            own = own | {"model.factory": f"{self.code[0]}:{factory}"}
        table = visits(50 * clients, sites=clients).with_columns(time=pl.col("person") // clients)
        super().__init__(root, target, TRAINING | own | (settings or {}), clients, table)

    def join(self, name, data=None, **options):
        return super().join(name, data, code=self.code, **options)

    def assert_trained_as_simulated(self, outcomes):
        simulated = self.assert_as_simulated(outcomes)
        # A client that sent zeros would miss by about half of what training moved.
        settings = {"data.path": self.root / "all.csv", "training.lr": 1e-9}
        hushfed.simulate(hushfed.load_spec(self.spec, settings), out=self.root / "still")
        assert np.abs(weights(simulated) - weights(self.root / "still")).max() > 0.02
