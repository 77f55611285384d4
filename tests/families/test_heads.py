"""Draft heads against transformers' multi-token prediction, and in the forms that other converters give them."""

import re

import numpy as np
import pytest
from draft_heads import with_head
from golden_checkpoints import edit_json, read_safetensors, unpack_checkpoint, write_safetensors
from golden_models import FAMILY_CASES, THRESHOLD, distance, expected, model_path
from head_logits import head_logits
from small_models import pending

import pymoe
from pymoe.convert.conversion import convert
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite, write_gguf

IDS = list(range(20, 60))


@pytest.mark.parametrize("case", [case for case in FAMILY_CASES if "head_logits" in expected(case)])
def test_heads_match_from_both_converters(case, tmp_path):
    convert(unpack_checkpoint(f"../families/{case}", tmp_path), tmp_path / "ours.gguf", "BF16", threads=1)
    for path in model_path(case), tmp_path / "ours.gguf":
        (found,) = head_logits(path, expected(case)["tokens"].tolist())
        assert distance(found, expected(case)["head_logits"]) <= THRESHOLD


def test_each_of_several_heads_has_its_own_block(tmp_path):
    file = ModelFile(with_head("mimo2-three", tmp_path)[0])
    first, _, third = head_logits(file.path, IDS)
    moved = {name.replace("blk.5.", "blk.3."): tensor for name, tensor in file.tensors.items() if "blk.5." in name}
    rewrite(file, tmp_path / "moved.gguf", None, moved)
    assert np.array_equal(head_logits(tmp_path / "moved.gguf", IDS)[0], third) and distance(first, third) > 1


def test_deepseek4_s_head_in_its_own_file_brings_its_own_mixer(tmp_path):
    """As llama.cpp's converter writes it with --mtp."""
    file = ModelFile(with_head("deepseek4", tmp_path)[0])
    mixer = {"output_hc_base.weight": pending(np.arange(4, dtype=np.float32))}
    rewrite(file, tmp_path / "whole.gguf", None, mixer)
    own = {name: tensor for name, tensor in file.tensors.items() if not re.match(r"blk\.[012]\.", name)}
    write_gguf(tmp_path / "head.gguf", file.metadata.typed, own | mixer)
    (apart,) = head_logits(tmp_path / "floats.gguf", IDS, tmp_path / "head.gguf")
    assert np.array_equal(apart, head_logits(tmp_path / "whole.gguf", IDS)[0])
    assert distance(apart, head_logits(file.path, IDS)[0]) > 0.1


def test_ollama_s_form_of_qwen35_s_head(tmp_path):
    file, tensors = ModelFile(model_path("qwen35moe")), {}
    outer = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    outer = {f"nextn.{ours}": theirs for ours, theirs in (outer | {"shared_head_norm": "norm"}).items()}
    for name in [name for name in file.tensors if name.startswith("blk.3.")]:
        tensor, stem, tensors[name] = file.tensors[name], name[6:-7], None
        if match := re.fullmatch(r"ffn_(\w+)_exps", stem):
            for expert, rows in enumerate(tensor.data):
                tensors[f"mtp.layers.0.mlp.experts.{expert}.{match[1]}_proj.weight"] = pending(rows, tensor.format.name)
        else:
            offsets = stem.endswith("norm") and pending(tensor.data.view(np.float32) - 1)
            tensors[f"mtp.{outer.get(stem, f'layers.0.{stem}')}.weight"] = offsets or tensor
    keys = {"block_count": 3, "nextn_predict_layers": None, "attention.recurrent_layers": None}
    keys |= {"attention.head_count_kv": [0, 0, 1]}
    rewrite(file, tmp_path / "m.gguf", {f"qwen35moe.{key}": value for key, value in keys.items()}, tensors)
    assert distance(head_logits(tmp_path / "m.gguf", IDS)[0], head_logits(file.path, IDS)[0]) < 1e-4


@pytest.mark.parametrize(("case", "norm"), [("deepseek3", "shared_head.norm"), ("bailingmoe2", "final_layernorm")])
def test_a_head_that_is_stored_as_one_more_layer_is_converted(case, norm, tmp_path):
    """This one repeats the only layer of a model, from the token's embedding alone. So the logits are the same."""
    folder = unpack_checkpoint(model_path(case).parent, tmp_path)
    stored = read_safetensors(folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in stored.items() if ".layers." not in name}
    for layer in "01":
        tensors |= {
            name.replace(".layers.1.", f".layers.{layer}."): t for name, t in stored.items() if ".layers.1." in name
        }
    (table,), width = (name for name in stored if "embed" in name), stored["model.norm.weight"][1][0]
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), stored[table][1])  # which a norm leaves as they are
    parts = {"enorm": np.ones(width), "hnorm": np.ones(width), "eh_proj": np.eye(width, 2 * width)}
    parts = {f"model.layers.1.{name}.weight": values for name, values in parts.items()} | {table: signs}
    tensors |= {name: ("F32", values.shape, values.astype(np.float32).tobytes()) for name, values in parts.items()}
    write_safetensors(
        folder / "model.safetensors", tensors | {f"model.layers.1.{norm}.weight": stored["model.norm.weight"]}
    )
    edit_json(folder / "config.json", num_hidden_layers=1, first_k_dense_replace=0, mlp_layer_types=None)
    convert(folder, tmp_path / "m.gguf", "F32", threads=1)
    wanted = pymoe.load(tmp_path / "m.gguf", threads=1).logits(IDS)
    assert distance(head_logits(tmp_path / "m.gguf", IDS)[0], wanted) <= THRESHOLD
