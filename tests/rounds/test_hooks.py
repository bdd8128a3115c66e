"""Each hook against a loop that is written by hand, and what no hook may do."""

import copy
import inspect
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rounds import own_hooks
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from toys import blobs, flat

import hushfed
from hushfed.learning.hooks import NO_HOOKS

FILE = Path(own_hooks.__file__)
ROWS = {name: torch.tensor(a) for name, a in blobs(5, [3, 4, 6, 6, 9], classes=2).items()}
X, Y, CLIENT = ROWS.values()
DATA = hushfed.Federation.from_tensors(X, Y, CLIENT, test=(X, Y))
SPEC = {"seed": 0, "training": {"rounds": 3, "batch_size": "full", "local_epochs": 2}}
PRIVATE = {"aggregation.clip": 0.5, "privacy": {"noise_multiplier": 1.0, "delta": 1e-5}}
HOOKS = {
    "loss": ("model.loss", "smoothed"),
    "client_optimizer": ("training.optimizer", "rmsprop"),
    "server_optimizer": ("server.optimizer", "adam"),
    "client_update": ("training.update", "update"),
}
with torch.random.fork_rng():
    torch.manual_seed(0)
    MODEL = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))


def run(settings=None, data=DATA, **more):
    return hushfed.simulate(hushfed.load_spec(SPEC, settings), MODEL, data, **more)


def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr=lr)


def by_hand(
    loss=None, client_optimizer=sgd, server_optimizer=None, client_update=None, rates=(1,) * 3
):
    shared, states = copy.deepcopy(MODEL), [{} for _ in range(5)]
    server = (server_optimizer or (lambda weights: sgd(weights, 1.0)))(shared.parameters())
    for number, rate in enumerate(rates, 1):
        for weight in shared.parameters():
            weight.grad = torch.zeros_like(weight)
        for client, state in enumerate(states):
            own, (x, y) = copy.deepcopy(shared), (X[client == CLIENT], Y[client == CLIENT])
            optimizer = client_optimizer(own.parameters())
            optimizer.param_groups[0]["lr"] *= rate

            def closure(own=own, x=x, y=y):
                own.zero_grad()
                (value := (loss or functional.cross_entropy)(own(x), y)).backward()
                return value

            if client_update:
                client_update(own, [(x, y)], SimpleNamespace(round=number, state=state))
            else:
                optimizer.step(closure), optimizer.step(closure)
            for weight, trained in zip(shared.parameters(), own.parameters(), strict=True):
                weight.grad += (weight - trained).detach() * len(x) / len(X)
        server.step()
    return flat(shared)


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("keyword", HOOKS)
def test_a_hook_gives_the_hand_written_loop_also_across_a_resume(keyword, live, tmp_path):
    key, name = HOOKS[keyword]
    hook = {keyword: getattr(own_hooks, name)}
    settings, given = ({}, hook) if live else ({key: f"{FILE}:{name}"}, {})
    run(settings | {"training.rounds": 2}, out=tmp_path, **given)
    result = run(settings, out=tmp_path, resume=True, **given)
    assert_close(flat(result.model), by_hand(**hook))
    assert hushfed.verify(tmp_path).ok
    stored = tmp_path / "stored-code" / f"{keyword}.py"
    assert (f'"<live>:{name}"' in (tmp_path / "spec.toml").read_text()) == live
    assert not stored.exists() if live else stored.read_bytes() == FILE.read_bytes()


@pytest.mark.parametrize(
    "hook",
    [
        {"client_optimizer": lambda weights: torch.optim.LBFGS(weights, lr=0.1, max_iter=2)},
        {"server_optimizer": lambda weights: torch.optim.Adafactor(weights, lr=0.1)},
        {"server_optimizer": lambda weights: torch.optim.NAdam(weights, lr=0.1)},
        {"server_optimizer": lambda weights: torch.optim.Rprop(weights)},
    ],
)
def test_other_optimisers_of_torch(hook):
    assert_close(flat(run(**hook).model), by_hand(**hook), atol=1e-4, rtol=1e-3)


def test_a_schedule_scales_an_own_optimisers_rate():
    result = run({"training.schedule": "linear"}, client_optimizer=own_hooks.rmsprop)
    expected = by_hand(client_optimizer=own_hooks.rmsprop, rates=(1, 2 / 3, 1 / 3))
    assert_close(flat(result.model), expected)


def plain_sgd(model, batches, context):
    optimizer = sgd(model.parameters())
    for x, y in (batch for _ in range(2) for batch in batches):
        optimizer.zero_grad()
        context.loss(model(x), y).backward()
        optimizer.step()


PERSONAL = {"personalisation.layers": ["2"], "data.holdout": 0.2, "data.holdout_by": "rows"}
DEVICES = hushfed.Federation.from_tensors(X, Y, CLIENT, person=CLIENT // 2)
EXAMPLE = PRIVATE | {"privacy.unit": "example", "training.min_examples": 3}


@pytest.mark.parametrize(
    ("settings", "data", "hook"),
    [
        ({}, DATA, {"client_update": plain_sgd}),
        ({"training.proximal": 2.0}, DATA, {"client_optimizer": sgd}),
        ({"data.encoding.scale": "private"}, DATA, {"client_update": plain_sgd}),
        (PERSONAL, DATA, {"client_update": plain_sgd}),
        (PRIVATE | {"privacy.unit": "person"}, DEVICES, {"client_update": plain_sgd}),
        (EXAMPLE | {"training.proximal": 2.0}, DATA, {"client_optimizer": sgd}),
    ],
)
def test_sgd_as_a_hook_is_the_built_in_sgd(settings, data, hook):
    settings = settings | {"training.batch_size": 2}
    assert_close(flat(run(settings, data, **hook).model), flat(run(settings, data).model))


def filling(value):
    def update(model, batches, context):
        if len(next(iter(batches))[0]) == 4:
            for weight in model.parameters():
                weight.data.fill_(value)

    return update


@pytest.mark.parametrize(("value", "moved"), [(1e30, 0.5 / 5), (torch.nan, 0), (torch.inf, 0)])
def test_one_wild_update_moves_the_model_by_at_most_the_clip(value, moved):
    settings = PRIVATE | {"training.rounds": 1}
    still = flat(run(settings, client_update=lambda *_: None).model)
    distance = (flat(run(settings, client_update=filling(value)).model) - still).norm()
    assert distance.item() == pytest.approx(moved, abs=1e-6)


def reshaping(model, batches, context):
    model[0].weight.data = torch.zeros(7)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ({"client_update": reshaping}, r"shape \(3, 4\) as '0.weight'"),
        ({"client_update": lambda model, *_: model.state_dict()}, "returns weights"),
        ({"client_update": lambda *given: given[2].state.update(n=1)}, "state holds 'n'"),
        ({"client_update": lambda model: None}, "update fails .TypeError"),
        ({"client_optimizer": lambda _: sgd(MODEL.parameters())}, "over the parameters"),
        ({"client_optimizer": sgd(MODEL.parameters())}, "function that makes the optimiser"),
        ({"server_optimizer": lambda _: None}, "no torch.optim.Optimizer"),
        ({"loss": nn.Bilinear(2, 2, 1)}, "trainable parameters"),
        ({"metrics": [len]}, "map names to functions"),
        ({"metrics": {"loss": own_hooks.rows}}, "cannot be called 'loss'"),
        ({"metrics": {"all": lambda output, _: output}}, "return one number"),
        ({"algorithm": 3}, "Subclass hushfed.Algorithm"),
    ],
)
def test_a_faulty_hook_is_refused_before_anything_is_written(hook, message, tmp_path):
    with pytest.raises(hushfed.InputError, match=message):
        run(PRIVATE, out=tmp_path / "run", **hook)
    assert not (tmp_path / "run").exists()


def test_a_fault_in_a_file_is_told_with_its_line(tmp_path):
    (tmp_path / "own.py").write_text("def update(model, batches, context):\n    model(3)\n")
    with pytest.raises(hushfed.ModelError, match=r"TypeError.*, at line 2 of own\.py"):
        run({"training.update": f"{tmp_path}/own.py:update"})


def test_an_update_that_thaws_a_frozen_batch_norm_is_refused():
    model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 2))
    with pytest.raises(hushfed.ModelError, match=r"'0.running_mean'.*model.train\(\) would thaw"):
        hushfed.plan(SPEC, model, DATA, client_update=lambda m, *rest: plain_sgd(m.train(), *rest))


def test_a_client_update_is_refused_where_the_units_are_inside_a_client():
    with pytest.raises(hushfed.SpecError, match="own-update-needs-whole-clients"):
        hushfed.plan(hushfed.load_spec(SPEC, EXAMPLE), MODEL, DATA, client_update=plain_sgd)


@pytest.mark.parametrize(
    ("settings", "data"), [({}, DATA), (PRIVATE | {"privacy.unit": "person"}, DEVICES)]
)
def test_a_state_stays_with_its_client(settings, data, tmp_path):
    found = []

    class Update:
        calls = 0

        def __call__(self, model, batches, context):
            self.calls += 1
            [(x, _)] = batches
            kept = context.state.get("rows", x[:0])
            found.append(self.calls == 1 and kept.equal(x.repeat(context.round - 1, 1)))
            context.state["rows"] = torch.cat([kept, x])

    run(settings | {"training.rounds": 2}, data, client_update=Update(), out=tmp_path)
    run(settings, data, client_update=Update(), out=tmp_path, resume=True)
    assert len(found) >= 15 and all(found)


def test_an_updates_draws_repeat_under_a_seed_and_differ_between_clients_and_rounds():
    def draws(seed):
        def update(model, batches, context):
            found.update([torch.rand(1).item(), torch.rand(1, generator=context.generator).item()])

        found = set()
        run({"seed": seed}, client_update=update)
        return found

    assert draws(0) == draws(0) and len(draws(0) - draws(1)) == 2 * 15


def test_metrics_see_all_test_rows_in_the_targets_units():
    import polars as pl

    frame = pl.DataFrame(
        {"a": X[:, 0].numpy(), "kwh": 500 + 90 * X[:, 1].numpy(), "home": CLIENT.numpy()}
    )
    data = hushfed.Federation.from_frame(frame, client="home", target="kwh", test=frame)
    metrics = {"mean error": lambda o, t: (o - t).abs().mean(), "top": lambda _, t: t.max()}
    quality = hushfed.simulate(SPEC, data=data, metrics=metrics).summary["quality"]
    assert quality["mean error"] == pytest.approx(quality["mae"], 1e-5)
    assert quality["top"] == pytest.approx(frame["kwh"].max(), 1e-5)


def test_a_resume_needs_the_same_hooks(tmp_path):
    file, out = Path(shutil.copy(FILE, tmp_path)), tmp_path / "run"
    settings = {"model.metrics": [f"{file}:positives", f"{file}:rows"]}
    assert run(settings, out=out, loss=own_hooks.smoothed).summary["quality"]["rows"] == len(X)
    for other in ({}, {"model.loss": f"{file}:smoothed"}):
        with pytest.raises(hushfed.SpecError, match="loss was <live>:smoothed"):
            run(settings | other, out=out, resume=True)
    with pytest.raises(hushfed.SpecError, match="again as the keyword loss"):
        hushfed.simulate(out / "spec.toml", MODEL, DATA, out=out, resume=True)
    file.write_text(file.read_text() + "\n")
    with pytest.raises(hushfed.SpecError, match="metric_0's source differs"):
        run(settings, out=out, resume=True, loss=own_hooks.smoothed)
    (out / "stored-code" / "metric_1.py").write_text("")
    assert "metric_1.py was changed" in hushfed.verify(out).problems[0]


def test_a_published_copy_has_the_files_and_says_what_came_from_python(cli, tmp_path):
    settings = PRIVATE | {"seed": None, "population.size": 5}
    settings |= {"data.encoding": {"classes": [0, 1], "source": "public"}}
    settings |= {"model.metrics": [f"{FILE}:rows"], "server.optimizer": f"{FILE}:adam"}
    run(settings, out=tmp_path / "run", client_update=own_hooks.update)
    cli("publish", tmp_path / "run", "--out", tmp_path / "copy")
    spec = (tmp_path / "copy" / "spec.toml").read_text()
    assert '["stored-code/metric_0.py:rows"]' in spec and '"<live>:update"' in spec
    assert str(FILE.parent) not in spec and hushfed.verify(tmp_path / "copy").ok
    assert "client_update came from Python" in (tmp_path / "copy" / "published.json").read_text()


@pytest.mark.parametrize("call", ["simulate", "plan", "audit", "join"])
def test_each_call_has_a_keyword_for_each_hook(call):
    """They are spelled out, so that help() and a notebook's completion show them."""
    missing = vars(NO_HOOKS).keys() - inspect.signature(getattr(hushfed, call)).parameters.keys()
    assert missing == ({"server_optimizer"} if call == "join" else set())
