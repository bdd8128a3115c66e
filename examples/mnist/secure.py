"""What secure aggregation and distributed noise cost in accuracy: `k1000.toml` at 10% dropout.

The long runs skip the masks. A short one first shows that this changes no bit of the model.
Run it again to continue where it stopped.
"""

import argparse
from pathlib import Path
from statistics import mean

from experiments import SEEDS, Overrides, Study
from safetensors.numpy import load_file

DROPOUT: Overrides = {"population.dropout": 0.1}
SECURE: Overrides = {
    "secure_aggregation.max_dropout": 0.2,
    "secure_aggregation.max_corrupt": 0.05,
    "secure_aggregation.masks": False,
}
NARROW: Overrides = SECURE | {"secure_aggregation.bits": 16}
NO_NOISE: Overrides = {"privacy": None, "aggregation.weighting": "equal"}
CENTRAL: Overrides = {"privacy.amplification": False}
DISTRIBUTED: Overrides = {"privacy.trust": "distributed"}

CASES = {
    "no-noise-open": NO_NOISE,
    "no-noise-32-bits": NO_NOISE | SECURE,
    "no-noise-16-bits": NO_NOISE | NARROW,
    "central-open": CENTRAL,
    "central-32-bits": CENTRAL | SECURE,
    "distributed-32-bits": DISTRIBUTED | SECURE,
}


class SecureStudy(Study):
    def masks_change_nothing(self) -> bool:
        models = []
        for name, masks in (("masked", True), ("unmasked", False)):
            short = {"training.rounds": 3, "secure_aggregation.masks": masks}
            keys = DROPOUT | CASES["distributed-32-bits"] | short
            self._run(name, "k1000", 1, keys, self._federation(None))
            weights = load_file(self.out / name / "seed1" / "model.safetensors")
            models.append({key: tensor.tobytes() for key, tensor in weights.items()})
        return models[0] == models[1]

    def row(self, name: str) -> str:
        keys, data = DROPOUT | CASES[name], self._federation(None)
        runs = [self._run(name, "k1000", seed, keys, data) for seed in SEEDS]
        privacy = runs[0].summary["privacy"]
        cells = [
            name,
            f"{privacy['epsilon']:.2f}" if privacy else "",
            f"{privacy['noise_multiplier']:.2f}" if privacy else "",
            f"{mean(run.accuracy for run in runs):.2f}%",
            ", ".join(f"{run.accuracy:.2f}" for run in runs),
            str(sum(run.summary["rounds"]["aborted"] for run in runs)),
        ]
        return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="an .npz of x_train, y_train, x_test and y_test")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    parser.add_argument("--threads", type=int, help="default: every core")
    options = parser.parse_args()
    if not options.mnist.is_file():
        parser.error(f"{options.mnist} is not a file")
    study = SecureStudy(options.mnist, options.out.absolute(), options.threads)
    print(f"The same model with and without masks: {study.masks_change_nothing()}\n")
    print("| run | ε | z | accuracy | by seed | aborted rounds |\n|---|---|---|---|---|---|")
    for case in CASES:
        print(study.row(case), flush=True)
