"""The ways in which files store the same model, and what is read of them."""

import re

import gguf
import numpy as np
import pytest
from golden_models import distance
from random_weights import before_guard_page
from reference import Reference
from small_models import MODELS, pending, widened

import pymoe
from pymoe.engine.step import Taps
from pymoe.errors import ModelError, ScheduleError
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite

TYPES = pytest.mark.parametrize("types", [(), ("Q5_1",)], ids=["floats", "quantised"])
IDS = list(range(3, 100, 8))


@pytest.fixture
def written(tmp_path):
    def write(name, types=(), keys=None, optional=""):
        small = MODELS[name].but(keys, optional)
        return ModelFile((widened(small, types) if types else small).write(tmp_path / "m.gguf"))

    return write


def changed(file, tensors, keys=None):
    rewrite(file, file.path.with_name("changed.gguf"), keys, tensors)
    return pymoe.load(file.path.with_name("changed.gguf"))


def fused(file, parts, whole, axis, suffix="weight"):
    changes = {}
    for name in file.tensors:
        if name.endswith(f".{parts[-1]}.{suffix}"):
            tensors = [file.tensors[name.replace(parts[-1], part)] for part in parts]
            data = np.concatenate([tensor.data for tensor in tensors], axis)
            changes |= {tensor.name: None for tensor in tensors}
            changes[name.replace(parts[-1], whole)] = pending(data, tensors[0].format.name)
    assert changes
    return changes


@TYPES
@pytest.mark.parametrize(
    "layout", ["gate and up", "gate and up and their bias", "a tensor each", "qkv", "qkv and its bias"]
)
def test_layouts_give_the_same_bits(layout, types, written):
    file, qkv = written("gpt-oss", types), (["attn_q", "attn_k", "attn_v"], "attn_qkv", 0)
    if layout.startswith("gate and up"):
        names = ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", 1
        changes = fused(file, *names) | (fused(file, *names, "bias") if "bias" in layout else {})
    elif layout == "a tensor each":
        stacked = {name: tensor for name, tensor in file.tensors.items() if "_exps" in name}
        changes = dict.fromkeys(stacked)
        for name, tensor in stacked.items():
            changes |= {
                name.replace("_exps", f".{e}"): pending(d, tensor.format.name) for e, d in enumerate(tensor.data)
            }
    else:
        changes = fused(file, *qkv) | (fused(file, *qkv, "bias") if "bias" in layout else {})
    assert np.array_equal(changed(file, changes).logits(IDS), pymoe.load(file.path).logits(IDS))


@pytest.mark.parametrize("name", ["gemma4-dense", "bailingmoe3", "qwen35moe", "olmoe", "beam"])
def test_fused_qkv_in_families_with_attention_of_their_own(name, written):
    file = written(name, optional="attn_k.scale")
    changes = fused(file, ["attn_q", "attn_k", "attn_v"], "attn_qkv", 0)
    assert np.array_equal(changed(file, changes).logits(IDS), pymoe.load(file.path).logits(IDS))


@pytest.mark.parametrize("types", [(), ("Q8_0",)], ids=["floats", "quantised"])
def test_the_older_layout_of_latent_attention(types, tmp_path):
    small = MODELS["deepseek2"].but({"expert_used_count": 12, "expert_group_count": 1})
    small = widened(small, types) if types else small
    file, changes = ModelFile(small.write(tmp_path / "m.gguf")), {}
    for layer in range(3):
        keys, values = f"blk.{layer}.attn_k_b.weight", f"blk.{layer}.attn_v_b.weight"
        whole = np.concatenate([small.values[keys].swapaxes(1, 2), small.values[values]], 1).astype(np.float32)
        whole = whole.reshape(-1, whole.shape[2])
        data = pymoe.ops.quantize(whole, file.tensors[values].format.id)
        changes |= {keys: None, values: None, f"blk.{layer}.attn_kv_b.weight": pending(data, *types)}
    metadata = {"deepseek2.attention.head_count_kv": 5}
    for key in ("attention.key_length", "attention.value_length"):
        metadata |= {f"deepseek2.{key}": small.keys[f"{key}_mla"], f"deepseek2.{key}_mla": None}
    assert distance(changed(file, changes, metadata).logits(IDS), Reference(small, IDS).logits) < (
        0.1 if types else 0.003
    )


@pytest.mark.parametrize("name", ["gpt-oss", "scout", "nemotron-puzzle", "llama"])
def test_scales_multiply_products_before_their_bias(name, tmp_path):
    matrices = "attn_q attn_v attn_output ffn_up ffn_down ffn_up_exps ffn_gate_exps ffn_down_exps ffn_up_shexp output"
    small = MODELS[name].but(optional="output " + " ".join(f"{matrix}.scale" for matrix in matrices.split()))
    found = pymoe.load(small.write(tmp_path / "m.gguf")).logits(IDS)
    assert distance(found, Reference(small, IDS).logits) < 0.003


def test_draft_and_vision_tensors_are_skipped(written):
    file = written("glm4moe")
    extra = {name.replace("blk.2.", "blk.3."): t for name, t in file.tensors.items() if name.startswith("blk.2.")}
    extra |= {
        name: pending(np.ones((3, 8), np.int64), "I64") for name in ("v.blk.0.attn_q.weight", "blk.3.nextn.eh_proj")
    }
    model = changed(file, extra)
    assert list(model.schedule) == [0, 3, 3]
    assert np.array_equal(model.logits(IDS), pymoe.load(file.path).logits(IDS))


def test_a_layer_routed_by_token_id_runs_its_table_and_refuses_a_schedule(tmp_path):
    small = MODELS["qwen3moe"].but()
    file = ModelFile(small.write(tmp_path / "m.gguf"))
    table = np.argsort(np.random.default_rng(0).random((small.vocab_size, 12)))[:, :3].astype(np.int32)
    model = changed(file, {"blk.1.ffn_gate_tid2eid.weight": pending(table, "I32")})
    found = model.logits(IDS, model.make_schedule("0:5", rescale=False))
    assert distance(found, Reference(small, IDS, [5, 3, 3], {1: table[IDS]}).logits) < 0.003
    for schedule in ("1:4", [3, 0, 3]):
        with pytest.raises(ScheduleError, match=r"layer 1.*token"):
            model.logits(IDS, schedule)
    for wrong in (table + 1, table - 1):
        with pytest.raises(ModelError, match="tid2eid"):
            changed(file, {"blk.1.ffn_gate_tid2eid.weight": pending(wrong, "I32")})


@pytest.mark.parametrize(("types", "count"), [((), 3), (("Q5_1",), 2), (("Q4_K", "Q8_0"), 1), ((), 0)])
def test_only_the_chosen_experts_are_read(types, count, written):
    """The others are moved to an unreadable page."""
    model = pymoe.load(written("gemma4-moe", types).path, count, threads=2)
    runner, taps, guarded = model._engine().runner, Taps(routing=True), before_guard_page(np.zeros(8, np.uint8))
    wanted = runner.evaluate(runner.context(model.schedule), IDS[:1], taps=taps)
    for layer, mixture in runner.graph.mixtures.items():
        unused = np.setdiff1d(range(12), taps.experts[layer])
        assert len(unused) == 12 - count
        for matrix in mixture.matrices:
            matrix.addresses[unused] = guarded.ctypes.data + guarded.nbytes
    assert np.array_equal(model.logits(IDS[:1]), wanted)


def test_an_unsupported_architecture_lists_the_supported(written):
    with pytest.raises(ModelError, match=re.escape("'novamoe' is not supported") + ".*gemma4.*qwen3moe"):
        changed(written("llama"), {}, {"general.architecture": "novamoe"})


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_shuffled_shards_with_any_alignment(isa, alignment, written, tmp_path):
    """The gguf package writes them, with the counts of experts as an array of another type."""
    file = written("gemma4-moe", ("Q4_K", "Q6_K", "Q5_1", "F16"))
    for number, names in enumerate(np.array_split(np.random.default_rng(0).permutation(list(file.tensors)), 2)):
        writer = gguf.GGUFWriter(tmp_path / f"м [2]-0000{number + 1}-of-00002.gguf", "gemma4")
        writer.add_custom_alignment(alignment)
        keys = {key: np.asarray(value).tolist() for key, value in file.metadata.items() if key.startswith("gemma4.")}
        for key, value in (keys | {"gemma4.expert_used_count": [3] * 5, "split.no": number, "split.count": 2}).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name in names:
            tensor = file.tensors[name]
            writer.add_tensor(str(name), tensor.data, raw_dtype=gguf.GGMLQuantizationType(tensor.format.id))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    assert np.array_equal(pymoe.load(writer.path).logits(IDS), pymoe.load(file.path).logits(IDS))
