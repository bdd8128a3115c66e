import pytest
import torch
from toys import blobs, flat

import hushfed
from hushfed.report.wording import extension_lines

SPEC = {
    "seed": 5,
    "data": {"holdout": 0.25, "holdout_by": "rows"},
    "model": {"hidden": [5]},
    "training": {"rounds": 4, "batch_size": 3},
    "population": {"dropout": 0.2},
    "run": {"threads": 1},
}
LOCAL = {"privacy": {"delta": 1e-5, "noise_multiplier": 0.1, "trust": "local"}}


@pytest.mark.parametrize(
    "settings",
    [
        {"aggregation.rule": "median", "hostile.attack": "flipped_labels"},
        {"compression": {"top_k": 0.2, "bits": 4}, "personalisation.layers": [-1]}
        | {"training.cohort": 8},
        {"gossip.graph": "random", "hostile.scale": 2, "aggregation.clip": 1.0} | LOCAL,
    ],
    ids=["robust", "memory", "gossip"],
)
def test_threads_and_a_stop_change_nothing(settings, tmp_path):
    def run(more, **options):
        data = hushfed.Federation.from_tensors(**blobs(clients=12, rows=[4, 8, 12] * 4))
        return hushfed.simulate(hushfed.load_spec(SPEC, settings | more), data=data, **options)

    unbroken = run({})
    run({"training.rounds": 2}, out=tmp_path)
    resumed = run({"run.threads": 3}, out=tmp_path, resume=True)
    assert torch.equal(flat(resumed.model), flat(unbroken.model))
    assert resumed.summary["remedies"] == unbroken.summary["remedies"]
    assert hushfed.verify(tmp_path).ok


def test_the_figures_are_put_in_words():
    settings = {"compression.bits": 8, "personalisation": {}, "hostile.share": 0.25}
    data = hushfed.Federation.from_tensors(**blobs(clients=4))
    remedies = hushfed.simulate(hushfed.load_spec(SPEC, settings), data=data).summary["remedies"]
    remedies["gossip"] = {"spread": 0.5, "node_quality": {"accuracy": 0.9}}
    text = "\n".join(text for _, text in extension_lines(remedies))
    assert "1 client sent huge updates" in text
    assert "47 B an update, 3.7 times less" in text  # 43 values and one scale.
    assert "means over 3 clients" in text
    assert f"accuracy {remedies['personalisation']['accuracy']['personal']:.1%}, against" in text
    assert "lie 0.500 from the mean, and have accuracy 90.0%" in text
