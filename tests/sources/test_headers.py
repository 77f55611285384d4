"""Small models with the traits of published files' headers: what they leave out, and what they say oddly."""

from typing import NamedTuple

import numpy as np
import pytest
from golden_models import distance
from reference import Reference
from small_models import MODELS, pending
from vocabularies import CONTROL, NORMAL, byte_level, metadata, sentencepiece

import pymoe
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite


class Header(NamedTuple):
    model: str
    #: What the publisher meant. The reference sees all of it, and the file all but the `absent` keys.
    keys: dict
    absent: str
    vocabulary: dict
    stops: set
    starts: list
    #: A change to the file's tensors and keys.
    layout: object = None


def gemma(eos_type, model="gemma4", **keys):
    typed = [("<pad>", CONTROL), ("<eos>", eos_type), ("<bos>", CONTROL), ("<unk>", CONTROL), ("<turn|>", CONTROL)]
    typed += [("<|tool_response>", CONTROL), *((text, NORMAL) for text in ("H", "i", "▁", "Hi"))]
    return metadata(model, typed, merges=["H i"], bos_token_id=2, add_space_prefix=False, **keys)


def bpe(pre, *controls, **keys):
    """The first control token has id 256."""
    return byte_level(controls, pre=pre, **keys)


def unsplit_expansion(small, file):
    keys, tensors = {"attention.head_count_kv": small.keys["attention.head_count"]}, {}
    for key in ("attention.key_length", "attention.value_length"):
        keys |= {key: small.keys[f"{key}_mla"], f"{key}_mla": None}
    for layer in range(3):
        to_keys, to_values = (f"blk.{layer}.attn_{part}_b.weight" for part in "kv")
        whole = np.concatenate([small.values[to_keys].swapaxes(1, 2), small.values[to_values]], 1).astype(np.float32)
        tensors |= {to_keys: None, to_values: None}
        tensors[f"blk.{layer}.attn_kv_b.weight"] = pending(whole.reshape(-1, whole.shape[2]))
    return keys, tensors


def a_tensor_each(small, file):
    tensors = {name: None for name in file.tensors if "_exps" in name}
    for name in list(tensors):
        tensors |= {name.replace("_exps", f".{e}"): pending(rows) for e, rows in enumerate(file.tensors[name].data)}
    routers = {name: values for name, values in small.values.items() if "gate_inp" in name}
    return {}, tensors | {name: pending(values.astype(np.float16), "F16") for name, values in routers.items()}


def with_senses(small, file):
    tensors = {f"{part}.blk.0.attn_q.weight": pending(np.ones((3, 8), np.float32)) for part in ("v", "a", "mm")}
    return {"vision.block_count": 1, "audio.block_count": 1}, tensors


def with_head(small, file):
    """A whole attention layer, after layers that go by their interval."""
    head = {name.replace("blk.1.", "blk.3."): t for name, t in file.tensors.items() if name.startswith("blk.1.")}
    head |= {f"blk.3.nextn.{name}.weight": file.tensors["output_norm.weight"] for name in ("enorm", "hnorm")}
    head["blk.3.nextn.eh_proj.weight"] = pending(np.eye(45, 90, dtype=np.float32))
    return {"block_count": 4, "nextn_predict_layers": 1, "rope.dimension_sections": [1, 1, 0, 0]}, head


def yarn(factor):
    return {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, "rope.scaling.original_context_length": 64}


ONE_GROUP, GROUPS = (
    {"expert_group_count": 1, "expert_group_used_count": 1},
    "expert_group_count expert_group_used_count",
)
V2 = ONE_GROUP | {"rope.scaling.yarn_log_multiplier": 0.0707, "expert_weights_scale": 1.0}
V2_ABSENT = f"{GROUPS} expert_gating_func expert_weights_norm"
QWEN, GLM = ("<|endoftext|>", "<|im_end|>"), ("<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>")
DEEPSEEK = {"bos_token_id": 256, "eos_token_id": 257, "add_bos_token": True}
SENTENCE = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
GLM_ROLES = {"eos_token_id": 256, "bos_token_id": 257, "eot_token_id": 258, "eom_token_id": 259}
HEADERS = {
    "Gemma 4, Unsloth": Header(
        "gemma4-moe", {"attention.shared_kv_layers": 0}, "", gemma(NORMAL, eos_token_id=4), {1, 4, 5}, [2]
    ),
    "Gemma 4, early": Header("gemma4-moe", {}, "", gemma(CONTROL, eos_token_id=1, add_bos_token=False), {1, 4, 5}, [2]),
    "Gemma 4 E2B": Header(
        "gemma4-dense",
        {"feed_forward_length": [53, 53, 53, 106, 106]},
        "",
        gemma(NORMAL, eos_token_id=4),
        {1, 4, 5},
        [2],
    ),
    "Gemma 4, Ollama": Header(
        "gemma4-moe",
        {},
        "",
        gemma(CONTROL, "llama", pre="gemma4", add_bos_token=False, eos_token_id=1, eos_token_ids=[1, 4, 5]),
        {1, 4, 5},
        [2],
        with_senses,
    ),
    "Qwen3-30B": Header(
        "qwen3moe",
        {"rope.dimension_count": 10},
        "rope.dimension_count",
        bpe("qwen2", *QWEN, eos_token_id=257, add_bos_token=False),
        {256, 257},
        [],
    ),
    "Qwen3-235B 128K": Header(
        "qwen3moe",
        yarn(4.0),
        "",
        bpe("qwen2", *QWEN, bos_token_id=256, eos_token_id=257, add_bos_token=False),
        {256, 257},
        [],
    ),
    "Qwen3.6 with a head": Header(
        "qwen35moe",
        {"full_attention_interval": 2},
        "attention.recurrent_layers feed_forward_length",
        bpe(
            "qwen35",
            *QWEN,
            "<|fim_pad|>",
            "<|repo_name|>",
            "<|file_sep|>",
            bos_token_id=256,
            eos_token_id=257,
            add_bos_token=False,
        ),
        set(range(256, 261)),
        [],
        with_head,
    ),
    "gpt-oss": Header(
        "gpt-oss",
        {"attention.sliding_window_pattern": 2, **yarn(32.0)},
        "attention.sliding_window_pattern",
        bpe(
            "gpt-4o",
            "<|startoftext|>",
            "<|endoftext|>",
            "<|return|>",
            "<|call|>",
            "<|end|>",
            bos_token_id=256,
            eos_token_id=257,
        ),
        {257, 258, 259},
        [],
    ),
    "GLM-4.5-Air": Header("glm4moe", ONE_GROUP, GROUPS, bpe("glm4", *GLM, **GLM_ROLES), {256, 258, 259}, []),
    "GLM-4.7-Flash": Header(
        "deepseek3",
        ONE_GROUP | {"rope.scaling.type": "none", "rope.scaling.factor": 1.0},
        "expert_gating_func rope.scaling.type rope.scaling.factor rope.scaling.yarn_log_multiplier",
        bpe("glm4", *GLM, **GLM_ROLES),
        {256, 258, 259},
        [],
    ),
    "DeepSeek-Coder-V2-Lite": Header(
        "deepseek2", V2, V2_ABSENT, bpe("deepseek-llm", *SENTENCE, **DEEPSEEK), {257}, [256], unsplit_expansion
    ),
    "DeepSeek-V2.5": Header(
        "deepseek2",
        V2 | {"attention.q_lora_rank": 21, "expert_weights_scale": 16.0},
        V2_ABSENT,
        bpe("deepseek-llm", *SENTENCE, **DEEPSEEK),
        {257},
        [256],
        unsplit_expansion,
    ),
    "DeepSeek-V3-0324": Header("deepseek3", ONE_GROUP, GROUPS, bpe("deepseek-v3", *SENTENCE, **DEEPSEEK), {257}, [256]),
    "DeepSeek-R1, older": Header(
        "deepseek3", ONE_GROUP, GROUPS, bpe("deepseek-v3", *SENTENCE, **DEEPSEEK), {257}, [256], unsplit_expansion
    ),
    "Kimi K2": Header(
        "deepseek3",
        ONE_GROUP | yarn(32.0) | {"expert_weights_scale": 2.827},
        GROUPS,
        bpe("kimi-k2", "[BOS]", "[EOS]", "<|im_end|>", bos_token_id=256, eos_token_id=257),
        {257, 258},
        [],
        unsplit_expansion,
    ),
    "Nemotron-3-Nano": Header(
        "nemotron-puzzle",
        ONE_GROUP | {"rope.dimension_count": 84, "attention.layer_norm_epsilon": 0.01},
        "expert_gating_func",
        bpe("pixtral", "<s>", "<|im_end|>", bos_token_id=256, eos_token_id=257, add_bos_token=False),
        {257},
        [],
    ),
    "Mixtral, 2023": Header(
        "mixtral",
        {"embedding_length": 48, "attention.key_length": 8, "expert_feed_forward_length": 53},
        "attention.key_length expert_feed_forward_length",
        sentencepiece(["▁Hi"], bos_token_id=1, eos_token_id=2),
        {2},
        [1],
        a_tensor_each,
    ),
    "Llama 4 Scout": Header(
        "scout",
        {"context_length": 10485760, "expert_used_count": 1},
        "",
        bpe("llama4", "<|begin_of_text|>", "<|eot|>", **DEEPSEEK),
        {257},
        [256],
    ),
    "Llama 4 Maverick": Header(
        "maverick",
        {"context_length": 1 << 20},
        "",
        bpe("llama4", "<|begin_of_text|>", "<|eot|>", **DEEPSEEK),
        {257},
        [256],
    ),
    "Instella-MoE": Header("instella-moe", {}, "", bpe("deepseek-v3", *SENTENCE, **DEEPSEEK), {257}, [256]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HEADERS)
def test_logits_stops_and_start(name, tmp_path):
    header = HEADERS[name]
    small = MODELS[header.model].but(header.keys, vocab_size=280)
    file = ModelFile(small.write(tmp_path / "m.gguf"))
    keys, tensors = header.layout(small, file) if header.layout else ({}, {})
    keys = {
        f"{small.architecture}.{key}": value for key, value in (keys | dict.fromkeys(header.absent.split())).items()
    }
    rewrite(file, file.path, keys | header.vocabulary, tensors)
    model, ids = pymoe.load(file.path), small.ids(16)
    assert distance(model.logits(ids), Reference(small, ids).logits) < 0.02
    assert model.tokenizer.stop_ids == header.stops
    assert model.tokenizer.encode("") == header.starts
    assert model.generate("Hi", 3, temperature=0).tokens == model.generate("Hi", 3, temperature=0, draft="off").tokens
