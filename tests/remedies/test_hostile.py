import numpy as np
import pytest
import torch
from toys import blobs, flat, round_log, send

import hushfed
from hushfed.simulation.hostile import hostile_clients

CLIP, SECURE = {"aggregation.clip": 2.0}, {"secure_aggregation": {}}
LOCAL = CLIP | {"privacy": {"delta": 1e-5, "noise_multiplier": 0.001, "trust": "local"}}
HUGE = {"hostile": {}}


@pytest.mark.parametrize(
    ("settings", "mean"),
    [
        (HUGE, 0.8 + 0.2 * 100),
        ({"hostile.attack": "flipped_sign"}, 0.8 - 0.2),
        ({"hostile.attack": "flipped_sign", "hostile.scale": 9}, 0.8 - 0.2 * 9),
        ({"hostile.attack": "flipped_labels", "hostile.share": 0.3}, 0.7 - 0.3),
        (HUGE | {"aggregation.rule": "median"}, 1),
        (HUGE | {"aggregation.rule": "trimmed_mean", "aggregation.trim": 0.2}, 1),
        (HUGE | {"aggregation.rule": "trimmed_mean", "aggregation.trim": 0.1}, (7 + 100) / 8),
        # The clip binds them only where a coordinator sees their updates.
        (HUGE | CLIP, 0.8 + 0.2 * 2),
        (HUGE | CLIP | {"compression.bits": 1}, 0.8 + 0.2 * 2),
        (HUGE | CLIP | {"hostile.scale": 10} | SECURE, 0.8 + 0.2 * 10),
        (HUGE | LOCAL | {"hostile.scale": 10}, 0.8 + 0.2 * 10),
        (HUGE | LOCAL, 0),  # That sum is far longer than the clip allows, and is skipped.
        (HUGE | {"aggregation.clip": 0.5, "gossip.graph": "complete"}, 0.8 * 0.5 + 0.2 * 100),
    ],
    ids=str,
)
def test_the_mean_under_attack_where_each_honest_update_is_one(settings, mean):
    assert flat(send([1.0] * 10, settings).model).item() == pytest.approx(mean, abs=3e-3)


@pytest.mark.parametrize("settings", [{}, LOCAL], ids=["open", "local noise"])
def test_updates_that_are_not_finite_are_rejected_and_logged(settings, tmp_path):
    result = send([1.0] * 10, settings | {"hostile.attack": "non_finite"}, out=tmp_path)
    assert flat(result.model).item() == pytest.approx(0.8 if settings else 1, abs=3e-3)
    assert round_log(tmp_path)[0]["rejected"] == 2
    assert result.summary["remedies"]["hostile"] == {"attack": "non_finite", "clients": 2}


def test_a_claim_says_that_it_does_not_cover_clients_that_nobody_clips():
    def warned(settings):
        return any("only the honest" in note for note in send([1] * 5, settings).summary["notes"])

    assert warned(HUGE | LOCAL)
    assert not warned(HUGE | LOCAL | {"privacy.trust": "central"})


def test_flipped_labels_train_as_data_that_was_flipped_beforehand():
    arrays, spec = blobs(rows=[3, 9] * 10, classes=4), {"seed": 1, "training": {"rounds": 2}}
    attacked = hushfed.load_spec(spec, {"hostile.attack": "flipped_labels"})
    flipped = hostile_clients(attacked, np.ones(20))[arrays["client"]]
    before = arrays | {"y": np.where(flipped, 3 - arrays["y"], arrays["y"])}
    models = [
        flat(
            hushfed.simulate(hushfed.load_spec(s), data=hushfed.Federation.from_tensors(**a)).model
        )
        for s, a in ((attacked, arrays), (spec, before), (spec, arrays))
    ]
    torch.testing.assert_close(models[0], models[1])
    assert not torch.allclose(models[0], models[2])


def test_the_hostile_are_an_exact_share_of_those_who_train_also_without_a_seed():
    spec, sizes = hushfed.load_spec(HUGE), np.arange(100) % 2
    hostile = hostile_clients(spec, sizes)
    assert (hostile.sum(), sizes[hostile].min()) == (10, 1)
    assert (hostile == hostile_clients(spec, sizes)).all()
