"""Client drift on three quadratic clients, beside its closed form."""

import numpy as np
from torch import nn

import hushfed

# A client's loss is curvature * (w - optimum)², from rows whose input is the curvature's root.
CURVATURES, OPTIMA, SIZES = np.array([1.0, 4.0, 0.25]), np.array([0.0, 1.0, 4.0]), [1, 2, 3]
LR = 0.1
GLOBAL_OPTIMUM = np.average(OPTIMA, weights=SIZES * CURVATURES)


def train(settings, curvatures=CURVATURES, optima=OPTIMA):
    client = np.repeat(np.arange(len(SIZES)), SIZES)
    x = np.sqrt(curvatures)[client, None]
    data = hushfed.Federation.from_tensors(x, x[:, 0] * optima[client], client)
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    spec = {"seed": 0, "training": {"rounds": 1, "batch_size": "full", "lr": LR}}
    return hushfed.simulate(hushfed.load_spec(spec, settings), model, data)


def limit(rounds, epochs, mu):
    settings = {"rounds": rounds, "local_epochs": epochs, "proximal": mu}
    return train({f"training.{key}": v for key, v in settings.items()}).model.weight.item()


def closed_form(epochs, mu):
    """A round takes each client `part` of the way to its own optimum."""
    pull = 2 * CURVATURES + mu
    part = 2 * CURVATURES / pull * (1 - (1 - LR * pull) ** epochs)
    return np.average(OPTIMA, weights=SIZES * part)


def main():
    print(f"global optimum {GLOBAL_OPTIMUM:.4f}")
    print(f"weighted mean of the local optima {np.average(OPTIMA, weights=SIZES):.4f}")
    for epochs, mu in ((1, 0.0), (10, 0.0), (250, 0.0), (250, 1.0), (250, 8.0)):
        found, expected = limit(60, epochs, mu), closed_form(epochs, mu)
        print(f"{epochs} epochs, μ = {mu:g}: {found:.4f}, closed form {expected:.4f}")
    for name, clients in {"these": (), "identical": (np.ones(3), np.full(3, 5.0))}.items():
        drift = train({"population.drift_steps": 300}, *clients).summary["population"]["drift"]
        print(f"mean drift of {name} clients {drift['mean']:.4f}")
    print(f"closed form {abs(OPTIMA - GLOBAL_OPTIMUM).mean():.4f} and 0")


if __name__ == "__main__":
    main()
