"""Rounding by importance, and conversions for a budget."""

import filecmp
import os
import shutil
import struct

import gguf
import numpy as np
import pytest
from command_line import error_line, json_output, output
from golden_models import model_path
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import pending

import pymoe
from pymoe.files.formats import format_named
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import write_gguf
from pymoe.kernels.rounding import ROUNDED, Importance, round_matrix
from pymoe.quality.calibration import built_in_text
from pymoe.quality.compression import compress
from pymoe.quality.compression.allocation import ERRORS

MODEL = model_path("granitemoe")


def rounded(values, type, importance=None):
    return gguf.dequantize(round_matrix(values, format_named(type), importance), gguf.GGMLQuantizationType[type])


@pytest.mark.parametrize("type", ROUNDED)
def test_each_format_has_its_stated_error_and_importance_lowers_that_of_products(type):
    random = np.random.default_rng(0)
    values = random.standard_normal((37, 512), np.float32)
    x = (
        random.normal(size=(4000, 64)) @ random.normal(size=(64, 512)) + random.normal(size=(4000, 512))
    ) * random.lognormal(size=512)
    moments = (x.T @ x).astype(np.float32)
    importances = None, Importance(moments.diagonal()), Importance.of(moments)
    plain, weighted, fed = (rounded(values, type, importance) - values for importance in importances)
    assert np.mean(plain**2) == pytest.approx(ERRORS[type], rel=0.1)
    errors = [np.mean((x @ error.T) ** 2) for error in (plain, weighted, fed)]
    # Four levels clip much of what feedback adds.
    assert errors[1] < 0.9 * errors[0] and errors[2] < (0.85 if type == "Q2_K" else 0.7) * errors[1]


@settings(max_examples=60)
@given(
    st.sampled_from(ROUNDED), st.sampled_from([0, 1e-30, 1e-3, 1, 1e4]), st.sampled_from([0, 1, -1]), st.integers(0, 9)
)
def test_rows_are_rounded_apart_and_stay_finite(type, size, shift, seed):
    values = (np.random.default_rng(seed).standard_normal((19, 256), np.float32) * (seed > 2) + shift) * np.float32(
        size
    )
    found = rounded(values, type)
    assert np.array_equal(found[17:], rounded(values[17:], type))
    assert np.abs(found - values).max() <= 0.7 * np.abs(values).max() + 1e-5


def divergence(path, model=MODEL):
    quality = pymoe.load(path).perplexity(built_in_text()[7::2], against=pymoe.load(model), ctx_size=128, chunks=8)
    return quality.kl_divergence.value


@pytest.mark.parametrize("case", ["granitemoe", "gemma4-moe", "deepseek3", "nemotron-puzzle"])
def test_calibration_beats_plain_rounding_and_leaves_nothing_behind(case, tmp_path):
    for name, *flags in ("plain",), ("calibrated", "--calibrate"):
        output("convert", model_path(case), "--type", "Q4_0", "-o", tmp_path / name, *flags)
    assert divergence(tmp_path / "calibrated", model_path(case)) < divergence(tmp_path / "plain", model_path(case))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calibrated", "plain"]


def test_budgets_are_kept_and_other_engines_see_the_trained_routing(tmp_path):
    whole, out = (
        json_output("convert", MODEL, "--type", "Q4_0", "--calibrate", "-o", tmp_path / "whole"),
        tmp_path / "out",
    )
    budget = int(0.85 * whole["bytes_per_token"])
    made = json_output("convert", MODEL, "--bytes-per-token", budget, "-o", out, "--chart", tmp_path / "out.svg")
    key = "granitemoe.expert_used_count"
    assert made["bytes_per_token"] <= 1.02 * budget and made["mean_experts"] < whole["mean_experts"]
    assert ModelFile(out).metadata[key] == ModelFile(MODEL).metadata[key]
    assert pymoe.load(out).schedule != pymoe.load(MODEL).schedule and (tmp_path / "out.svg").exists()
    output("schedule", out, 1, "-o", out)
    assert set(pymoe.load(out).schedule) == {1}
    size = f"{1.2 * whole['size'] / 1000:.1f}K"
    assert whole["size"] < json_output("convert", MODEL, "--size", size, "-o", out)["size"] <= 1.2 * whole["size"]
    assert "budget is too small" in error_line("convert", MODEL, "--size", "1K", "-o", out)
    assert "expected a size" in error_line("convert", MODEL, "--size", "big", "-o", out)


def test_a_limit_on_the_divergence_is_measured_before_the_file_takes_its_place(tmp_path, monkeypatch):
    path = shutil.copy(MODEL, tmp_path)
    line = "convert", path, "-o", path, "--max-kl", 0.01, "-f", tmp_path / "text", "-t", 1
    (tmp_path / "text").write_text(built_in_text()[:3000], "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(compress, "_measured", lambda *_: compress.Compression(1, 1, 0.5, 1, 1))
        assert "the finest formats give 0.5" in error_line(*line)
    assert filecmp.cmp(path, MODEL, shallow=False)
    made = json_output(*line)
    assert made["kl_divergence"] <= 0.01 and made["size"] == os.path.getsize(path) < os.path.getsize(MODEL)
    assert sorted(os.listdir(tmp_path)) == ["model.gguf", "text"]


def test_both_forms_of_llama_cpp_s_importance_matrices(tmp_path):
    name = "blk.0.ffn_up_exps.weight"
    experts, _, width = ModelFile(MODEL).tensors[name].shape
    squares = np.tile(np.where(np.arange(width) % 8, 1e-3, 1).astype(np.float32), (experts, 1))
    squares[1] = 0  # an expert that the text never reached
    tensors = {f"{name}.in_sum2": pending(squares * 9), f"{name}.counts": pending(9 * squares[:, :1])}
    write_gguf(tmp_path / "new", {"general.type": "imatrix"}, tensors)
    (tmp_path / "old").write_bytes(
        struct.pack(f"<II{len(name)}sII", 1, len(name), name.encode(), 1, squares.size) + squares.tobytes()
    )

    def error(*flags):
        output("convert", MODEL, "--type", "IQ4_NL", "-o", tmp_path / "out", *flags)
        found, wanted = (ModelFile(path).tensors[name] for path in (tmp_path / "out", MODEL))
        difference = pymoe.ops.dequantize(found.data, "IQ4_NL") - pymoe.ops.dequantize(wanted.data, "BF16")
        return np.square(difference[..., ::8]).mean((1, 2))

    assert all((error("--imatrix", tmp_path / form) < 0.7 * error()).all() for form in ("new", "old"))
    assert "not an importance matrix" in error_line("convert", MODEL, "-o", tmp_path / "out", "--imatrix", __file__)
    assert "another model" in error_line(
        "convert", model_path("llama"), "-o", tmp_path / "out", "--imatrix", tmp_path / "new"
    )
