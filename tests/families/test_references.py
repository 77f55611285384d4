"""The families that `make.py` has references for, from llama.cpp's file and from our own conversion."""

import re
from pathlib import Path

import numpy as np
import pytest
from golden_checkpoints import unpack_checkpoint
from golden_models import THRESHOLD, distance
from small_models import pending

import pymoe
from pymoe.convert.conversion import convert
from pymoe.files.config import Config
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite

HERE = Path(__file__).parent
CASES = sorted(path.parent.name for path in HERE.glob("*/expected.npz"))
FUSED = {
    "attn_qkv_gate.": ("attn_qkv.", "attn_gate."),
    "ssm_beta_alpha.": ("ssm_beta.", "ssm_alpha."),
    "_down_inject.": ("_down.", "_inject."),
}


def expected(case):
    with np.load(HERE / case / "expected.npz") as arrays:
        return arrays["tokens"].tolist(), arrays["logits"]


def check(path, case, folder):
    """DeepSeek V4's experts are MXFP4, so their activations are rounded, and a few picks change. As floats, none do."""
    ids, wanted = expected(case)
    if case == "deepseek4":
        by_token = np.abs(pymoe.load(path).logits(ids) - wanted).max(1) / wanted.std()
        assert np.quantile(by_token, 0.95) <= 0.1
        convert(path, path := folder / "floats.gguf", "F32", threads=1)
    assert distance(pymoe.load(path).logits(ids), wanted) <= THRESHOLD


@pytest.mark.parametrize("case", CASES)
def test_logits_match_in_a_batch_and_token_by_token(isa, case, tmp_path):
    model, ids = pymoe.load(HERE / case / "model.gguf", threads=2), expected(case)[0]
    whole, session = model.logits(ids), model.session()
    check(HERE / case / "model.gguf", case, tmp_path)
    assert np.array_equal([session.eval([id]) for id in ids], whole)
    session.rewind(len(ids) - 8)
    assert np.array_equal(session.eval(ids[-8:]), whole[-1])
    if any(model.schedule):
        experts = model.trace(ids, expert_layers=1).experts
        fixed = {0: 2} if case == "deepseek4" else {}  # a table of token ids picks that layer's experts
        assert {layer: picks.shape[1] for layer, picks in experts.items()} == dict.fromkeys(experts, 1) | fixed


def fused_shapes(file):
    """llama.cpp's converter joins some pairs of matrices that ours keeps apart. Each pair counts as one here."""
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    for fused, (first, second) in FUSED.items():
        for name in [name for name in shapes if first in name and name.replace(first, second) in shapes]:
            (rows, columns), (more, _) = shapes.pop(name), shapes.pop(name.replace(first, second))
            shapes[name.replace(first, fused)] = rows + more, columns
    return shapes


@pytest.mark.parametrize("case", CASES)
def test_our_conversion_has_the_same_tensors_and_logits(case, tmp_path):
    convert(unpack_checkpoint(f"../families/{case}", tmp_path), tmp_path / "out.gguf", "BF16")
    ours, theirs = (ModelFile(path) for path in (tmp_path / "out.gguf", HERE / case / "model.gguf"))
    assert fused_shapes(ours) == fused_shapes(theirs)
    # The converter also counts draft blocks that a checkpoint lacks, and gives Kimi a value length that nothing reads.
    prefix, layers = theirs.metadata["general.architecture"] + ".", Config(theirs.metadata).layer_count
    for key, value in theirs.metadata.items():
        if key.startswith(prefix) and not re.search("block_count|nextn|kimi-linear.*value_length$", key):
            wanted = value[:layers] if case == "mimo2" and np.ndim(value) else value
            assert np.array_equal(ours.metadata.get(key), wanted), key
    check(ours.path, case, tmp_path)


def test_the_early_layout_of_qwen3_next(tmp_path):
    """One matrix, with each key head's query, key, values and gates together."""
    file, names = ModelFile(HERE / "qwen3next" / "model.gguf"), ("blk.0.attn_qkv.weight", "blk.0.attn_gate.weight")
    parts = [*np.split(file.tensors[names[0]].data, [16, 32]), file.tensors[names[1]].data]
    whole = np.concatenate([part.reshape(2, -1, 64) for part in parts], 1).reshape(-1, 64)
    rewrite(file, tmp_path / "m.gguf", None, dict.fromkeys(names) | {"blk.0.ssm_in.weight": pending(whole, "BF16")})
    check(tmp_path / "m.gguf", "qwen3next", tmp_path)
