"""Held-out perplexity of a pretrained model, and of it fine-tuned with and without privacy."""

import argparse
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from model import PRETRAINED, pretrained
from prepare import PADDING, write_rows
from transformers import AutoTokenizer

import hushfed

SPEC = Path(__file__).with_name("private.toml")
RUNS = {"private": {}, "non-private": {"privacy": None}}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speeches", type=Path, help="a .parquet with the columns role and text")
    parser.add_argument("--out", type=Path, required=True, help="the folder for rows and runs")
    parser.add_argument("--threads", type=int, help="default: every core")
    options = parser.parse_args(arguments)
    rows = options.out.absolute() / "rows.npz"
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(PRETRAINED, model_max_length=10**9)
        write_rows(options.speeches, rows, tokenizer.encode, tokenizer.eos_token_id)
        print(f"pretrained: perplexity {perplexity(pretrained(), rows):.1f}", flush=True)
        for name in RUNS:
            summary = fine_tune(name, rows, {"run.threads": options.threads})
            print(result_line(name, summary), flush=True)
    except (hushfed.HushfedError, OSError) as error:
        parser.exit(1 if isinstance(error, hushfed.RunError) else 2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command continues.\n")


def perplexity(model: torch.nn.Module, rows: Path) -> float:
    """Of a Hugging Face model on the held-out rows, by its own forward pass."""
    with np.load(rows) as arrays:
        x, y = (torch.from_numpy(arrays[name]) for name in ("x_test", "y_test"))
    total = 0.0
    with torch.no_grad():
        for tokens, targets in zip(x.split(8), y.split(8), strict=True):
            logits = model.eval()(tokens).logits.flatten(0, 1)
            total += torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")
    return math.exp(total / (y != PADDING).sum())


def fine_tune(name: str, rows: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The run's summary. Its folder lies beside the rows, and one that is there is continued."""
    folder = rows.with_name(name)
    spec = hushfed.load_spec(SPEC, {"data.path": str(rows), **settings, **RUNS[name]})
    return hushfed.simulate(spec, out=folder, resume=folder.exists()).summary


def result_line(name: str, summary: Mapping[str, Any]) -> str:
    line = f"{name}: perplexity {summary['quality']['perplexity']:.1f}"
    if privacy := summary["privacy"]:
        epsilon = math.ceil(privacy["epsilon"] * 100) / 100
        line += f" at ε = {epsilon:.2f}, δ = {privacy['delta']:g}"
    return line


if __name__ == "__main__":
    main()
