"""The benchmarks read our models' weights correctly, and the GPU benchmark runs and resumes without a GPU."""

import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from conftest import SMALL, hw5

from hw5lib.models.transformer import Transformer
from hw5lib.settings import get_settings

DIRECTORY = Path(__file__).parent.parent / "benchmarks"
BENCHMARK = [sys.executable, DIRECTORY / "run.py", "gpu", "--rehearse"]


@pytest.fixture
def model(monkeypatch):
    """A Transformer of one layer a side. The benchmarks' modules can be imported while it is in use."""
    monkeypatch.syspath_prepend(DIRECTORY)
    return Transformer(100, get_settings(**SMALL))


def test_weights_are_counted_on_the_side_that_uses_them(model):
    matrix_size = 32 * 32  # attention has four such matrices, and a feed-forward network two
    expected = (4 + 2 + 2) * matrix_size, (4 + 2 + 2) * matrix_size + 100 * 32
    assert import_module("harness").count_weights_per_token(model) == expected


def test_weights_get_fairseq_s_names(model):
    weights = import_module("translating").convert_weights_to_fairseq(model)
    expected = {"decoder.output_projection"}
    for side, attentions in ("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"]):
        parts = [name + suffix for name in attentions for suffix in (".q_proj", ".k_proj", ".v_proj", ".out_proj")]
        parts += [f"{name}_layer_norm" for name in (*attentions, "final")] + ["fc1", "fc2"]
        expected |= {f"{side}.layers.0.{part}" for part in parts}
        expected |= {f"{side}.{part}" for part in ("embed_tokens", "embed_positions", "layer_norm")}
    assert {name.rpartition(".")[0] for name in weights} == expected
    halves = [weights[f"decoder.layers.0.encoder_attn.{name}.weight"] for name in ("k_proj", "v_proj")]
    assert torch.equal(torch.cat(halves), model.decoder[0].cross_attention.kv_proj.weight)


def test_the_gpu_rehearsal_resumes(tmp_path):
    def run_parts(*options):
        parts = "lessons", "throughput-strong", "strong", "backtranslation", "search"
        return hw5("--results", tmp_path, "--repeats", 1, "--parts", *parts, *options, launcher=BENCHMARK).stdout

    assert "lessons | unfinished" in run_parts("--minutes", 0)
    table = run_parts()
    assert "1 of 1 pass" in table and "unfinished" not in table
    assert table.count("tokens/s") == 4 and table.count("test BLEU") == 2
    assert "search | hw5lib | " in table and (tmp_path / "backtranslation" / "backtranslated.jsonl").exists()
    assert run_parts("--minutes", 0) == table
