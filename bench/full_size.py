"""Write a GGUF file with a published model's shapes and formats, and random weights.

    python -m bench.full_size qwen3-30b qwen3.gguf --layers 12 --experts-type IQ4_XS

Layers add little to the residual stream, so routing follows the token and spreads over all the experts, as it does in a
trained model. The vocabulary is bytes and numbered tokens. `gemma4-assistant` is a draft head for `gemma4-26b`.
"""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pymoe.files.formats import format_named
from pymoe.files.writer import PendingTensor, write_gguf
from pymoe.kernels.isa import dequantize

#: Where a block keeps its F16 factors, if not in its first two bytes. Its other bytes may hold anything.
HALVES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
EXPERT_TYPES = [
    *HALVES,
    "Q4_0",
    "Q5_0",
    "Q8_0",
    "MXFP4",
    "IQ4_NL",
    "IQ4_XS",
    "IQ3_S",
    "IQ3_XXS",
    "IQ2_S",
    "IQ2_XS",
    "IQ2_XXS",
]
SPREAD, BRANCH, EXPERTS, DISTINCT_BLOCKS = 0.02, 0.02, 128, 1 << 16

Tensors = dict[str, PendingTensor]
Keys = dict[str, Any]


def vector(width: int, value: float = 1) -> PendingTensor:
    return PendingTensor(format_named("F32"), (width,), lambda: [np.full(width, value, np.float32).view(np.uint8)])


def matrix(type: str, *shape: int, gain: float = 1) -> PendingTensor:
    format, random = format_named(type), np.random.default_rng(SEEDS.spawn(1)[0])

    def chunks() -> Iterator[np.ndarray]:
        if type == "F32":
            yield random.normal(0, SPREAD * gain, shape).astype(np.float32).view(np.uint8)
            return
        blocks = random.integers(0, 256, (DISTINCT_BLOCKS, format.block_bytes), np.uint8)

        def scaled(factors: np.ndarray) -> np.ndarray:
            if type == "MXFP4":  # a power of two, and codes of both signs
                blocks[:, 0] = 127 + np.log2(np.abs(factors)).round()
            for at in HALVES.get(type, (0,)) if type != "MXFP4" else ():
                blocks[:, at : at + 2] = factors.astype(np.float16)[:, None].view(np.uint8)
            return blocks

        size = np.sqrt(np.square(dequantize(scaled(np.ones(DISTINCT_BLOCKS)), format)).mean())
        scaled(random.choice([-1, 1], DISTINCT_BLOCKS) * SPREAD * gain / size)
        for left in range(math.prod(shape) // format.block, 0, -DISTINCT_BLOCKS):
            yield blocks.take(random.integers(0, DISTINCT_BLOCKS, min(left, DISTINCT_BLOCKS)), axis=0)

    return PendingTensor(format, shape, chunks)


def qwen3(layers: int = 48, experts: str | None = None) -> tuple[str, Keys, Tensors]:
    """Qwen3-30B-A3B in Q4_K_M."""
    width, inner, vocabulary = 2048, 768, 151936
    tensors = {"token_embd": matrix("Q4_K", vocabulary, width, gain=50), "output": matrix("Q6_K", vocabulary, width)}
    for layer in range(layers):
        finer = "Q4_K" if layer % 2 else "Q6_K"
        own = dict.fromkeys(("attn_norm", "ffn_norm"), vector(width))
        own |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), vector(128))
        own |= {"attn_q": matrix("Q4_K", 4096, width), "attn_k": matrix("Q4_K", 512, width)}
        own |= {"attn_v": matrix(finer, 512, width), "attn_output": matrix("Q4_K", width, 4096, gain=BRANCH)}
        own |= {f"ffn_{part}_exps": matrix(experts or "Q4_K", EXPERTS, inner, width) for part in ("gate", "up")}
        own |= {"ffn_down_exps": matrix(experts or finer, EXPERTS, width, inner)}
        own |= {"ffn_gate_inp": matrix("F32", EXPERTS, width)}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    keys = _keys(layers, width, dense=6144, heads=32, head=128) | _expert_keys(inner) | {"attention.head_count_kv": 4}
    return "qwen3moe", keys, tensors


def gemma4(layers: int = 30, experts: str | None = None, is_assistant: bool = False) -> tuple[str, Keys, Tensors]:
    """Gemma-4 26B-A4B, with experts in Q4_K and Q5_1 and the rest in Q8_0."""
    (width, dense, period), inner = (1024, 8192, 4) if is_assistant else (2816, 2112, 6), 704
    slides = [(layer + 1) % period != 0 for layer in range(layers)]
    tensors = {"token_embd": matrix("Q8_0", 262144, width), "rope_freqs": vector(256)}
    for layer, is_local in enumerate(slides):
        head, kv_heads = (256, 8) if is_local else (512, 2)
        own = {"attn_norm": vector(width), "ffn_norm": vector(width), "layer_output_scale": vector(1)}
        own |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), vector(width, BRANCH))
        own |= {"attn_q": matrix("Q8_0", 16 * head, width), "attn_q_norm": vector(head, head**-0.25)}
        own |= {"attn_output": matrix("Q8_0", width, 16 * head), "ffn_down": matrix("Q8_0", width, dense)}
        own |= {f"ffn_{part}": matrix("Q8_0", dense, width) for part in ("gate", "up")}
        if not is_assistant:
            own |= {f"attn_{part}": matrix("Q8_0", kv_heads * head, width) for part in "kv"[: 1 + is_local]}
            own |= dict.fromkeys(("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"), vector(width))
            own |= {"attn_k_norm": own["attn_q_norm"], "ffn_gate_inp": matrix("F32", EXPERTS, width, gain=50)}
            own |= {"ffn_gate_up_exps": matrix(experts or "Q4_K", EXPERTS, 2 * inner, width)}
            own |= {"ffn_down_exps": matrix("Q5_1", EXPERTS, width, inner)}
            own |= {"ffn_gate_inp.scale": vector(width), "ffn_down_exps.scale": vector(EXPERTS)}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    keys = _keys(layers, width, dense, heads=16, head=512) | {
        "attention.head_count_kv": [8 if is_local else 2 for is_local in slides],
        "attention.sliding_window_pattern": slides,
        "attention.sliding_window": 1024,
        "attention.shared_kv_layers": 0,
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), 256),
        "rope.dimension_count": 512,
        "rope.freq_base_swa": 1e4,
        "embedding_length_per_layer_input": 0,
    }
    if not is_assistant:
        return "gemma4", keys | _expert_keys(inner) | {"final_logit_softcapping": 30.0}, tensors
    tensors |= {
        "nextn.pre_projection": matrix("Q8_0", width, 2 * 2816),
        "nextn.post_projection": matrix("Q8_0", 2816, width),
    }
    return "gemma4-assistant", keys | {"nextn_predict_layers": layers, "embedding_length_out": 2816}, tensors


def qwen3next(
    layers: int = 48, experts: str | None = None, count: int = 512, used: int = 10, vocabulary: int = 151936
) -> tuple[str, Keys, Tensors]:
    """Qwen3-Next-80B-A3B in Q4_K_M."""
    width, inner = 2048, 512
    tensors = {"token_embd": matrix("Q4_K", vocabulary, width, gain=50), "output": matrix("Q6_K", vocabulary, width)}
    for layer in range(layers):
        own = dict.fromkeys(("attn_norm", "post_attention_norm"), vector(width))
        own |= _experts(count, inner, width, experts, layer) | {"ffn_gate_inp_shexp": vector(width, 0)}
        if (layer + 1) % 4:
            own |= {"attn_qkv": matrix("Q4_K", 8192, width), "attn_gate": matrix("Q4_K", 4096, width)}
            own |= {"ssm_ba": matrix("Q4_K", 64, width), "ssm_out": matrix("Q4_K", width, 4096, gain=BRANCH)}
            own |= {"ssm_conv1d": matrix("F32", 8192, 4, gain=25), "ssm_norm": vector(128)}
            own |= {"ssm_a": vector(32, -0.1), "ssm_dt.bias": vector(32, 0)}
        else:
            own |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), vector(256))
            own |= {"attn_q": matrix("Q4_K", 8192, width), "attn_k": matrix("Q4_K", 512, width)}
            own |= {"attn_v": matrix("Q6_K", 512, width), "attn_output": matrix("Q4_K", width, 4096, gain=BRANCH)}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    keys = _keys(layers, width, dense=5120, heads=16, head=256) | _expert_keys(inner, count, used)
    state = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 32, "inner_size": 4096}
    keys |= {"attention.head_count_kv": 2, "rope.dimension_count": 64, "expert_shared_feed_forward_length": inner}
    return "qwen3next", keys | {f"ssm.{key}": value for key, value in state.items()}, tensors


def qwen35(layers: int = 40, experts: str | None = None) -> tuple[str, Keys, Tensors]:
    """Qwen3.5-35B-A3B in Q4_K_M, with its draft head: one more block of the kind that attends."""
    _, keys, tensors = qwen3next(max(layers, 4), experts, count=256, used=8, vocabulary=248320)
    head = {name.removeprefix("blk.3."): tensor for name, tensor in tensors.items() if name.startswith("blk.3.")}
    head |= {f"nextn.{name}": vector(2048) for name in ("enorm", "hnorm", "shared_head_norm")}
    head["nextn.eh_proj"] = matrix("Q8_0", 2048, 4096)
    for name in [name for name in tensors if name.endswith("ssm_ba")]:
        del tensors[name]
        tensors |= {name.removesuffix("ba") + part: matrix("Q4_K", 32, 2048) for part in ("alpha", "beta")}
    tensors |= {f"blk.{keys['block_count']}.{name}": tensor for name, tensor in head.items()}
    keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    return "qwen35moe", keys | {"rope.dimension_sections": [11, 11, 10, 0]}, tensors


def qwen4(layers: int = 40, experts: str | None = None) -> tuple[str, Keys, Tensors]:
    """Qwen4-35B-A3B in Q4_K_M: transformers' defaults for Qwen4-MoE, with the 8 of 256 experts that make 35B and 3B."""
    width, inner, count, vocabulary, streams, rank = 2048, 512, 256, 248320, 4, 320

    def gates(name: str, down: str, rows: int) -> Tensors:
        own = {"norm": vector(streams * width), down: matrix("Q4_K", rows, streams * width)}
        return {f"{name}_{part}": each for part, each in (own | {"up": matrix("Q5_0", streams * width, rank)}).items()}

    tensors = {"token_embd": matrix("Q4_K", vocabulary, width, gain=50), "output": matrix("Q6_K", vocabulary, width)}
    tensors |= gates("output_hc", "down", rank)
    for layer in range(layers):
        own = gates("hc_attn", "down_inject", rank + streams) | gates("hc_ffn", "down_inject", rank + streams)
        own |= _experts(count, inner, width, experts, layer) | {"ffn_gate_inp_shexp": vector(width, 0)}
        if (layer + 1) % 4:
            own |= {"attn_qkv_gate": matrix("Q4_K", 12288, width), "ssm_beta_alpha": matrix("Q4_K", 64, width)}
            own |= {"ssm_conv1d": matrix("F32", 8192, 4, gain=25), "ssm_out": matrix("Q4_K", width, 4096, gain=BRANCH)}
            own |= {"ssm_norm": vector(128), "ssm_a": vector(32, -0.1), "ssm_dt.bias": vector(32, 0)}
        else:
            own |= dict.fromkeys(("attn_q_norm", "attn_k_norm", "indexer.q_norm", "indexer.k_norm"), vector(256))
            own |= {"attn_q": matrix("Q4_K", 8192, width), "attn_k": matrix("Q4_K", 512, width)}
            own |= {"attn_v": matrix("Q6_K", 512, width), "attn_output": matrix("Q4_K", width, 4096, gain=BRANCH)}
            own |= {"indexer.q_proj": matrix("Q4_K", 4 * 256, width), "indexer.k_proj": matrix("Q4_K", 256, width)}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    keys = _keys(layers, width, dense=inner, heads=16, head=256) | _expert_keys(inner, count)
    attention = {"head_count_kv": 2, "indexer.head_count": 4, "indexer.key_length": 256, "indexer.top_k": 2048}
    state = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 32, "inner_size": 4096}
    keys |= {f"attention.{key}": value for key, value in attention.items()}
    keys |= {"attention.compress_ratios": [0 if (layer + 1) % 4 else 4 for layer in range(layers)]}
    keys |= {"hyper_connection.count": streams, "hyper_connection.low_rank": rank, "rope.dimension_count": 64}
    keys |= {"rope.dimension_sections": [11, 11, 10, 0], "expert_shared_feed_forward_length": inner}
    return "qwen4exp", keys | {f"ssm.{key}": value for key, value in state.items()}, tensors


def glm5(layers: int = 78, experts: str | None = None) -> tuple[str, Keys, Tensors]:
    """GLM-5 in Q4_K_M, without its three dense layers."""
    width, inner, count, vocabulary = 6144, 2048, 256, 154880
    tensors = {"token_embd": matrix("Q4_K", vocabulary, width, gain=50), "output": matrix("Q6_K", vocabulary, width)}
    for layer in range(layers):
        own = dict.fromkeys(("attn_norm", "ffn_norm"), vector(width)) | _experts(count, inner, width, experts, layer)
        own |= {"attn_q_a": matrix("Q4_K", 2048, width), "attn_q_b": matrix("Q4_K", 64 * 256, 2048)}
        own |= {"attn_kv_a_mqa": matrix("Q4_K", 576, width), "attn_output": matrix("Q4_K", width, 16384, gain=BRANCH)}
        own |= {"attn_k_b": matrix("Q5_0", 64, 512, 192), "attn_v_b": matrix("Q4_K", 64, 256, 512)}
        own |= {"attn_q_a_norm": vector(2048), "attn_kv_a_norm": vector(512), "exp_probs_b.bias": vector(count, 0)}
        own |= {"indexer.attn_q_b": matrix("Q4_K", 32 * 128, 2048), "indexer.attn_k": matrix("Q4_K", 128, width)}
        own |= {"indexer.proj": matrix("F32", 32, width)}
        own |= {"indexer.k_norm": vector(128), "indexer.k_norm.bias": vector(128, 0)}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
    keys = _keys(layers, width, dense=12288, heads=64, head=576) | _expert_keys(inner, count)
    attention = {"head_count_kv": 1, "value_length": 512, "key_length_mla": 256, "value_length_mla": 256}
    attention |= {"q_lora_rank": 2048, "kv_lora_rank": 512}
    attention |= {"indexer.head_count": 32, "indexer.key_length": 128, "indexer.top_k": 2048}
    keys |= {"rope.dimension_count": 64, "leading_dense_block_count": 0, "expert_shared_count": 1}
    keys |= {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5}
    return "glm-dsa", keys | {f"attention.{key}": value for key, value in attention.items()}, tensors


def _experts(count: int, inner: int, width: int, type: str | None, layer: int) -> Tensors:
    """With their router, and a shared one."""
    finer, own = "Q4_K" if layer % 2 else "Q6_K", {"ffn_gate_inp": matrix("F32", count, width)}
    for part, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
        usual, gain = (finer, BRANCH) if part == "down" else ("Q4_K", 1)
        own[f"ffn_{part}_exps"] = matrix(type or usual, count, *shape, gain=gain)
        own[f"ffn_{part}_shexp"] = matrix(usual, *shape, gain=gain)
    return own


def _keys(layers: int, width: int, dense: int, heads: int, head: int) -> Keys:
    keys: Keys = {"block_count": layers, "context_length": 32768, "embedding_length": width, "rope.freq_base": 1e6}
    attention = {"head_count": heads, "key_length": head, "value_length": head, "layer_norm_rms_epsilon": 1e-6}
    return keys | {"feed_forward_length": dense} | {f"attention.{key}": value for key, value in attention.items()}


def _expert_keys(width: int, count: int = EXPERTS, used: int = 8) -> Keys:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


def _vocabulary(size: int) -> Keys:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {"model": "llama", "tokens": tokens + [f"▁{id}" for id in range(len(tokens), size)], "eos_token_id": 2}
    keys |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * (size - len(tokens)), "scores": np.zeros(size, np.float32)}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


SEEDS = np.random.SeedSequence(0)
MODELS = {
    "qwen3-30b": qwen3,
    "qwen3-next": qwen3next,
    "qwen3.5-35b": qwen35,
    "qwen4-35b": qwen4,
    "glm-5": glm5,
    "gemma4-26b": gemma4,
    "gemma4-assistant": lambda layers=4, experts=None: gemma4(layers, is_assistant=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("output")
    parser.add_argument("--layers", type=int, default=argparse.SUPPRESS, help="fewer than the published model has")
    parser.add_argument("--experts-type", dest="experts", choices=EXPERT_TYPES)
    options = vars(parser.parse_args())
    output, (architecture, keys, tensors) = options.pop("output"), MODELS[options.pop("model")](**options)
    vocabulary, width = tensors["token_embd"].shape
    tensors = {
        name + ".weight" * (not name.endswith((".scale", ".bias", "ssm_a"))): tensor for name, tensor in tensors.items()
    }
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}
    last_norm = {} if "output_hc_norm.weight" in tensors else {"output_norm.weight": vector(width)}
    write_gguf(output, metadata | _vocabulary(vocabulary), last_norm | tensors)


if __name__ == "__main__":
    main()
