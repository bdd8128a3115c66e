"""The workloads' models. hushfed loads this file by its path, so it imports only torch."""

from torch import Tensor, nn


def tiny_dense() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def wide_dense() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 600), nn.ReLU(), nn.Linear(600, 100), nn.ReLU(), nn.Linear(100, 10)
    )


def meter_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(1, 16, 9),
        nn.ReLU(),
        nn.Conv1d(16, 16, 5),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(576, 64),
        nn.ReLU(),
        nn.Linear(64, 1),
    )


class Forecaster(nn.Module):
    def __init__(self, recurrent: nn.Module) -> None:
        super().__init__()
        self.recurrent, self.head = recurrent, nn.Linear(32, 6)

    def forward(self, x: Tensor) -> Tensor:
        forecast: Tensor = self.head(self.recurrent(x)[0][:, -1])
        return forecast


def gru() -> nn.Module:
    return Forecaster(nn.GRU(1, 32, batch_first=True))


def lstm() -> nn.Module:
    return Forecaster(nn.LSTM(1, 32, batch_first=True))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(100, 32)
        layers = (nn.TransformerEncoderLayer(32, 4, 64, 0.1, batch_first=True) for _ in range(2))
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(32, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.words(tokens)).mean(1))
        return logits


def transformer() -> nn.Module:
    return Transformer()


def dense_with_dropout() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
    )


def digits_dense() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
