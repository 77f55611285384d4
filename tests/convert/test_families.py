"""Each family's checkpoint gives the file that llama.cpp's converter made of it."""

import json
import math
from pathlib import Path

import golden_models
import numpy as np
import pytest
from golden_checkpoints import CASES, GOLDEN, edit_json, read_safetensors, unpack_checkpoint, write_safetensors

import pymoe
from pymoe.checkpoints.packed import join_scales, plain_names
from pymoe.checkpoints.safetensors import read_weights
from pymoe.checkpoints.settings import Settings
from pymoe.convert.checkpoint import Checkpoint
from pymoe.convert.conversion import convert
from pymoe.errors import ModelError
from pymoe.files.model_file import ModelFile


def converted(folder, type="BF16"):
    convert(folder, folder / "out.gguf", type, threads=2)
    return ModelFile(folder / "out.gguf")


def assert_same_tensors(ours, case):
    reference = ModelFile(GOLDEN / case / "model.gguf")
    assert ours.tensors.keys() == reference.tensors.keys()
    for name, expected in reference.tensors.items():
        tensor = ours.tensors[name]
        assert (tensor.format, tensor.shape) == (expected.format, expected.shape), name
        if name.endswith(("rope_freqs.weight", "ssm_a")):  # computed, so the last bit may differ
            np.testing.assert_allclose(tensor.data.view("<f4"), expected.data.view("<f4"), rtol=3e-7)
        else:
            assert np.array_equal(tensor.data, expected.data), name


@pytest.mark.parametrize("case", CASES)
def test_same_tensors_and_keys(case, tmp_path):
    ours = converted(unpack_checkpoint(case, tmp_path))
    assert_same_tensors(ours, case)
    for key, expected in ModelFile(GOLDEN / case / "model.gguf").metadata.typed.items():
        if key not in ("general.name", "general.size_label"):
            value = ours.metadata.typed[key]
            assert np.asarray(value).dtype == np.asarray(expected).dtype, key
            assert np.array_equal(value, expected), key


@pytest.mark.parametrize("case", CASES)
def test_the_converted_file_gives_the_golden_logits(case, tmp_path):
    model, wanted = pymoe.load(converted(unpack_checkpoint(case, tmp_path)).path), golden_models.expected(case)
    for schedule, key in ((None, "logits"), (wanted.get("schedule"), "schedule_logits"))[: 1 + any(model.schedule)]:
        schedule = None if schedule is None else model.make_schedule(schedule, rescale=False)
        assert golden_models.distance(model.logits(wanted["tokens"], schedule), wanted[key]) <= golden_models.threshold(
            case
        )


def test_bailing_has_the_names_shapes_and_keys_that_llama_cpp_gives_it(tmp_path):
    case = json.loads(Path(__file__).with_name("bailing.json").read_text())
    edit_json(tmp_path / "config.json", **case["config"])
    zeros = {name: ("BF16", shape, bytes(2 * math.prod(shape))) for name, shape in case["checkpoint"].items()}
    write_safetensors(tmp_path / "model.safetensors", zeros)
    checkpoint = Checkpoint(tmp_path)
    assert {name: list(weight.shape) for name, weight in checkpoint.tensors.items()} == case["tensors"]
    assert checkpoint.tensors["blk.0.ssm_a"].values().tolist() == [[1], [1]]
    for key, expected in case["keys"].items():
        assert checkpoint.metadata[key] == pytest.approx(expected), key


def test_sharded_checkpoint(tmp_path):
    whole = unpack_checkpoint("mixtral", tmp_path) / "model.safetensors"
    tensors = read_safetensors(whole)
    whole.unlink()
    places = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        write_safetensors(tmp_path / file, {name: t for name, t in tensors.items() if places[name] == file})
    edit_json(tmp_path / "model.safetensors.index.json", weight_map=places)
    assert_same_tensors(converted(tmp_path), "mixtral")
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(ModelError, match=r"model-1\.safetensors"):
        Checkpoint(tmp_path)


def test_fp8_matrices_meet_the_factors_of_their_tiles(tmp_path):
    path = unpack_checkpoint("deepseek3", tmp_path) / "model.safetensors"
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [48, 24]})
    meanings = {0x00: 0, 0x01: 2**-9, 0x08: 2**-6, 0x38: 1, 0xBC: -1.5, 0x7E: 448}
    codes = np.random.default_rng(0).choice(list(meanings), (128, 32)).astype(np.uint8)
    factors = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    packed = {name: ("F8_E4M3", codes.shape, codes.tobytes()), f"{name}_scale_inv": ("F32", (3, 2), factors.tobytes())}
    write_safetensors(path, read_safetensors(path) | packed)
    expected = np.vectorize(meanings.get, [float])(codes) * np.kron(factors, np.ones((48, 24)))[:128, :32]
    tensors = converted(tmp_path, "F32").tensors
    assert np.array_equal(tensors["blk.0.attn_k_b.weight"].data.view("<f4")[1], expected[64:96].T)
    assert np.array_equal(tensors["blk.0.attn_v_b.weight"].data.view("<f4")[1], expected[96:])


MODELOPT_TILES = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "weight_block_size": [2, 8]}
FLOAT_QUANTIZED = {"format": "float-quantized", "config_groups": {"all": {"weights": {"num_bits": 8}}}}


@pytest.mark.parametrize(
    ("method", "suffix", "shape", "stored_shape"),
    [
        ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", (4, 1, 1), (4, 1, 1)),
        ({"quant_method": "fp8"}, "_scale_inv", (4, 1, 1), (4,)),
        ({"quant_method": "fp8"}, "_scale_inv", (1, 1, 1), ()),
        ({"quant_method": "fp8", "weight_block_size": [2, 8]}, "_scale_inv", (4, 3, 2), (4, 3, 2)),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "_scale_inv", (4, 1, 2), (4, 1, 2)),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 8]}, "_scale_inv", (4, 6, 2), (4, 6, 2)),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (1, 1), ()),
        (MODELOPT_TILES, "_scale", (3, 2), (3, 1, 2, 1)),
        ({"quant_method": "fp8", "weight_block_size": [2, 8]}, ".qscale_weight", (3, 2), (3, 2)),
        ({"quant_method": "compressed-tensors", **FLOAT_QUANTIZED}, "_scale", (6, 1), (6, 1)),
        ({"quant_method": "compressed-tensors", **FLOAT_QUANTIZED}, "_scale", (6, 1), (6,)),
    ],
)
def test_fp8_factors_by_tensor_expert_row_and_tile(method, suffix, shape, stored_shape, tmp_path):
    random, whole = np.random.default_rng(0), (4, 6, 16)[-len(shape) :]
    signs, powers = random.integers(0, 2, whole), random.integers(-4, 4, shape)
    factors = (powers + 127).astype("u1") if method["quant_method"] == "mxfp8" else np.exp2(powers, dtype="<f4")
    tensors = {
        "w.weight": ("F8_E4M3", whole, (0x38 + 0x80 * signs).astype("u1").tobytes()),  # 1 and -1
        "w" + (suffix if suffix[0] == "." else f".weight{suffix}"): (
            "U8" if factors.dtype == "u1" else "F32",
            stored_shape,
            factors.tobytes(),
        ),
        **dict.fromkeys(("w.activation_scale", "w.input_scale", "w.qscale_act", "a.k_scale"), ("F32", (), bytes(4))),
    }
    write_safetensors(tmp_path / "model.safetensors", tensors)
    joined = join_scales(read_weights(tmp_path), Settings({"quantization_config": method}, tmp_path))
    assert joined.keys() == plain_names(tensors) == {"w.weight"}
    found = np.stack([joined["w.weight"].values(matrix, slice(1, 5)) for matrix in range(joined["w.weight"].count)])
    wanted = (1 - 2 * signs) * np.kron(np.exp2(powers), np.ones(np.floor_divide(whole, shape)))
    assert np.array_equal(found, wanted.reshape(-1, 6, 16)[:, 1:5])


@pytest.mark.parametrize("fused", [True, False])
def test_fp8_attention_that_was_quantised_shard_by_shard(fused, tmp_path):
    """Each of 2 shards has 4 heads of Q, and one of K and V, in tiles of 4 rows. V's first rows share a tile with K."""
    random, sizes = np.random.default_rng(0), [24, 6, 4]
    signs, factors = random.integers(0, 2, (2, 34, 8)), random.uniform(1, 2, (2, 9, 2)).astype("<f4")
    codes, values = (0x38 + 0x80 * signs).astype("u1"), (1 - 2 * signs) * factors.repeat(4, 1).repeat(4, 2)[:, :34]
    wanted = [part.reshape(-1, 8) for part in np.split(values, np.cumsum(sizes[:2]), 1)]
    parts = zip("qkv", np.split(codes, [24, 30], 1), np.split(factors, [6, 8], 1), strict=True)
    tensors = {}
    for kind, matrix, scales in [("qkv", codes, factors)] if fused else parts:
        tensors[f"a.{kind}_proj.weight"] = "F8_E4M3", (matrix.size // 8, 8), matrix.tobytes()
        tensors[f"a.{kind}_proj.weight_scale_inv"] = "F32", (scales.size // 2, 2), scales.tobytes()
    write_safetensors(tmp_path / "model.safetensors", tensors)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}, "qkv_shards": 2}
    settings = Settings(config | {"num_attention_heads": 8, "head_dim": 6, "v_head_dim": 4}, tmp_path)
    joined = join_scales(read_weights(tmp_path), settings)
    found = [joined[f"a.{kind}_proj.weight"].values() for kind in (["qkv"] if fused else "qkv")]
    assert np.array_equal(np.concatenate(found), np.concatenate(wanted))
    with pytest.raises(ModelError, match="expected 4 equal shards"):
        join_scales(read_weights(tmp_path), settings.but(qkv_shards=4))


def four_bits(format, **scheme):
    groups = {"all": {"weights": {"num_bits": 4, "group_size": 32} | scheme}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize("format", ["pack-quantized", "mxfp4-pack-quantized"])
def test_packed_nibbles_meet_the_factors_of_their_groups(format, tmp_path):
    random = np.random.default_rng(0)
    codes, powers = random.integers(0, 16, (6, 64)), random.integers(-4, 4, (6, 2))
    words = (codes.reshape(6, 8, 8) << 4 * np.arange(8)).sum(-1).astype("<u4").tobytes()
    if format == "pack-quantized":
        values, packed, scale = (
            codes - 8,
            ("I32", (6, 8), words),
            ("F32", (6, 2), np.exp2(powers, dtype="<f4").tobytes()),
        )
    else:
        values = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()[codes]
        packed, scale = ("U8", (6, 32), words), ("U8", (6, 2), (powers + 127).astype("u1").tobytes())
    tensors = {"w.weight_packed": packed, "w.weight_scale": scale, "w.weight_shape": ("I32", (2,), bytes(8))}
    write_safetensors(tmp_path / "model.safetensors", tensors)
    joined = join_scales(read_weights(tmp_path), Settings({"quantization_config": four_bits(format)}, tmp_path))
    assert joined.keys() == plain_names(tensors) == {"w.weight"}
    assert np.array_equal(joined["w.weight"].values(0, slice(1, 5)), (values * np.exp2(powers).repeat(32, 1))[1:5])


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_beside_a_checkpoint_is_refused(name, tmp_path):
    (unpack_checkpoint("llama", tmp_path) / name).touch()
    with pytest.raises(ModelError, match=f"adapter .{name}"):
        Checkpoint(tmp_path)


def test_a_draft_block_that_was_stripped_is_not_announced(tmp_path):
    path = unpack_checkpoint("glm4moe", tmp_path) / "model.safetensors"
    write_safetensors(path, {name: t for name, t in read_safetensors(path).items() if ".layers.4." not in name})
    metadata = Checkpoint(tmp_path).metadata
    assert metadata["glm4moe.block_count"] == 4
    assert "glm4moe.nextn_predict_layers" not in metadata


@pytest.mark.parametrize(
    ("case", "changes", "mention"),
    [
        ("llama", {"architectures": ["NovaForCausalLM"]}, "NovaForCausalLM.*MixtralForCausalLM"),
        ("llama", {"hidden_size": None}, "lacks the setting hidden_size"),
        ("llama", {"num_attention_heads": "4"}, "num_attention_heads is '4'"),
        ("llama", {"num_hidden_layers": 4}, "no tensors for layer 3"),
        ("llama", {"vocab_size": 300}, r"embedding has shape \(320, 64\)"),
        ("llama", {"head_dim": 24}, r"_proj\.weight has shape"),
        ("llama", {"head_dim": 2**31 - 1}, "heads of 2147483647 values"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 0}}, "rope_freqs"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("llama", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "modelopt NVFP4"),
        ("llama", {"quantization_config": four_bits("nvfp4-pack-quantized")}, "nvfp4"),
        ("llama", {"quantization_config": four_bits("pack-quantized", symmetric=False)}, "symmetric INT4"),
        ("llama", {"quantization_config": four_bits("pack-quantized", actorder="group")}, "pack-quantized"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen2moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("instella-moe", {"farskip_end_idx": 1}, "farskip_end_idx"),
        ("deepseek2", {"v_head_dim": 17}, "kv_b_proj"),
    ],
)
def test_settings_that_cannot_be_kept_are_refused(case, changes, mention, tmp_path):
    edit_json(unpack_checkpoint(case, tmp_path) / "config.json", **changes)
    with pytest.raises(ModelError, match=mention):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.experts.3.up_proj.weight"), "for 7 experts"),
        (lambda tensors: tensors.update({"model.layers.0.novel.weight": ("F32", [1], bytes(4))}), "novel.weight"),
        (lambda tensors: tensors.update({"lm_head.weight_scale_2": ("F32", [], bytes(4))}), "with NVFP4"),
        (lambda tensors: tensors.update({"model.norm.weight": ("I32", [64], bytes(256))}), "I32"),
        (lambda tensors: tensors.update({"model.norm.weight": ("F32", [64], bytes(8))}), "8 bytes"),
        (lambda tensors: tensors.update({"model.norm.weight": ("F32", [-1], b"")}), "malformed"),
    ],
)
def test_bad_tensors_are_named(change, mention, tmp_path):
    path = unpack_checkpoint("qwen3moe", tmp_path) / "model.safetensors"
    tensors = read_safetensors(path)
    change(tensors)
    write_safetensors(path, tensors)
    with pytest.raises(ModelError, match=mention):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage", "mention"),
    [
        ("model.safetensors", lambda content: content[:-1], "cut off"),
        ("model.safetensors", lambda content: content[:100], "cut off"),
        ("model.safetensors", lambda _: b"", "not a safetensors file"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("config.json", lambda content: content[:-9], "not valid JSON"),
        ("tokenizer.json", lambda content: content.replace(b'"vocab"', b'"words"'), "malformed tokenizer"),
    ],
)
def test_damaged_files_are_named(file, damage, mention, tmp_path):
    path = unpack_checkpoint("llama", tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=mention):
        converted(tmp_path)
