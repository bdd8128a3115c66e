"""The text example, on a tiny GPT-2 with random weights. Nothing is downloaded."""

import importlib
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from toys import flat

import hushfed

EXAMPLE = Path(__file__).parents[2] / "examples/text"


@pytest.fixture
def example(monkeypatch):
    """Imports one of the example's scripts. Their names are too common to leave loaded."""
    pytest.importorskip("peft")
    monkeypatch.syspath_prepend(EXAMPLE)
    yield importlib.import_module
    for file in EXAMPLE.glob("*.py"):
        sys.modules.pop(file.stem, None)


def tiny_gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **options))


def test_only_the_adapters_travel_and_hugging_face_agrees_on_the_perplexity(
    example, tmp_path, monkeypatch
):
    run, model, rows = example("run"), example("model"), tmp_path / "rows.npz"
    monkeypatch.setattr("hushfed.simulation.api.write_report", lambda _: None)  # Slow.
    speeches = {"role": list("abcdefghij") * 2, "text": ["to be, " * n for n in range(1, 21)]}
    pl.DataFrame(speeches).write_parquet(tmp_path / "speeches.parquet")
    run.write_rows(tmp_path / "speeches.parquet", rows, lambda text: list(text.encode()), 0)
    with np.load(rows) as arrays:
        assert not set(arrays["client_train"]) & set(arrays["client_test"])
    tiny_gpt2().save_pretrained(tiny := tmp_path / "tiny")
    (tmp_path / "tiny.py").write_text(f"import model\nbuild = lambda: model.build({str(tiny)!r})")
    settings = {"model.factory": f"{tmp_path / 'tiny.py'}:build", "server.lr": 1.0}
    settings |= {"training.rounds": 2, "training.sampling": "all", "run.threads": 1}
    settings |= {"privacy.noise_multiplier": 5.0}

    found = {}
    for name in run.RUNS:
        found[name] = summary = run.fine_tune(name, rows, settings)
        assert "the frozen first layers run once" in summary["engine_reason"]
        adapters = 4 * (16 + 16) + 4 * (64 + 16)
        assert summary["cost"]["bytes_up"] == 2 * 8 * adapters * 4
        stock = model.with_adapters(model.pretrained(tiny))
        stock.load_state_dict(load_file(tmp_path / name / "model.safetensors"))
        assert summary["quality"]["perplexity"] == approx(run.perplexity(stock, rows), rel=1e-4)
    assert found["non-private"]["quality"]["perplexity"] < run.perplexity(tiny_gpt2(), rows)
    assert found["private"]["privacy"]["unit"] == "client"
    # Two Gaussian releases at z = 5 are one with μ = √2 / 5, whose exact ε is 0.8889.
    assert run.result_line("private", found["private"]).endswith("at ε = 0.89, δ = 0.0001")


def test_a_peft_model_trains_as_it_is_and_as_by_its_own_loss(example):
    from peft import LoraConfig, get_peft_model

    options = LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    module = get_peft_model(tiny_gpt2(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0), options)
    tokens = torch.randint(128, (4, 9))
    mask = (torch.arange(9) < torch.tensor([[9], [3], [6], [5]])).long()
    labels = tokens.masked_fill(mask == 0, -100)
    x = {"input_ids": tokens[:, :-1], "attention_mask": mask[:, :-1]}
    data = hushfed.Federation.from_tensors(x, labels[:, 1:], [0] * 4)
    trained = hushfed.simulate({"training": {"rounds": 1, "lr": 10.0}}, module, data).model

    before = flat(module)
    module(input_ids=tokens, attention_mask=mask, labels=labels).loss.backward()
    torch.optim.SGD(module.parameters(), lr=10.0).step()
    assert (flat(module) - before).norm() > 1e-3
    assert (flat(trained) - flat(module)).norm() < 1e-3 * (flat(module) - before).norm()
