"""Small GGUF models with random weights. The reference runs once, and each tensor that it asks for is made up."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np
from gguf import GGMLQuantizationType, quants
from reference import Reference

from pymoe import ops
from pymoe.files.formats import format_named
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, write_gguf


def pending(data, type="F32"):
    """A tensor to write, from its numbers or from uint8 [..., row bytes]."""
    data, format = np.ascontiguousarray(data).view(np.uint8), format_named(type)
    return PendingTensor(
        format, (*data.shape[:-1], data.shape[-1] // format.block_bytes * format.block), lambda: [data]
    )


class StoredModel:
    """A file as a source for the reference."""

    def __init__(self, path):
        file = ModelFile(path)
        self.architecture = file.metadata["general.architecture"]
        self.keys = {key.removeprefix(f"{self.architecture}."): value for key, value in file.metadata.items()}
        self.values = {
            name: quants.dequantize(tensor.data, GGMLQuantizationType(tensor.format.id)).astype(np.float64)
            for name, tensor in file.tensors.items()
        }
        self.vocab_size = len(self.values["token_embd.weight"])

    def has(self, name):
        return name in self.values

    def tensor(self, name, shape):
        return self.values[name].reshape(shape)


@dataclass
class SmallModel:
    """`optional` lists the optional tensors that it has. Each matrix takes one of the `types` that fit its rows."""

    architecture: str
    keys: dict
    optional: str = ""
    types: tuple = ()
    vocab_size: int = 101
    values: dict = field(default_factory=dict, init=False, repr=False)
    tensors: dict = field(default_factory=dict, init=False, repr=False)

    def but(self, keys=None, optional="", **fields):
        return replace(self, keys=self.keys | (keys or {}), optional=f"{self.optional} {optional}", **fields)

    def has(self, name):
        return (name.split(".", 2)[2] if name.startswith("blk.") else name) in self.optional.split()

    def tensor(self, name, shape):
        if name not in self.values:
            # The legacy generator's numbers are fixed for good, which stored results rely on.
            random = np.random.RandomState(zlib.crc32(name.encode()))
            values, type = self._made_up(name, random.standard_normal(shape)).astype(np.float32), "F32"
            if len(shape) > 1 and not any(part in name for part in ("gate_inp", "conv1d", "norm", ".bias")):
                fitting = [type for type in self.types if shape[-1] % format_named(type).block == 0 and shape[-1] > 1]
                type = fitting[random.randint(len(fitting))] if fitting else "F32"
            data = values.view(np.uint8) if type == "F32" else ops.quantize(values, GGMLQuantizationType[type])
            self.tensors[name] = pending(data, type)
            self.values[name] = quants.dequantize(data, GGMLQuantizationType[type]).astype(np.float64)
        return self.values[name]

    def _made_up(self, name, normal):
        if name.endswith("ssm_a"):
            return np.exp(normal / 2) * (1 if self.architecture == "bailingmoe3" else -0.3)
        if name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight", "scale", "scale.weight", "freqs.weight")):
            return np.exp(normal / 4)
        if name.endswith(".bias"):
            return normal / (10 if "exp_probs_b" in name else 3)
        return normal / normal.shape[-1] ** 0.5 if normal.ndim > 1 and "token_embd" not in name else normal

    def ids(self, count, seed=0):
        return np.random.RandomState(seed).randint(self.vocab_size, size=count).tolist()

    def write(self, path):
        Reference(self, [0])
        metadata = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        write_gguf(path, {"general.architecture": self.architecture} | metadata, self.tensors)
        return path


def _attention(**keys):
    return {f"attention.{key}": value for key, value in keys.items()}


def _experts(**keys):
    return {f"expert_{key}": value for key, value in keys.items()}


def _ssm(**keys):
    return {f"ssm.{key}": value for key, value in keys.items()}


# No size is a multiple of a vector's width, and no two that could be confused are equal.
_DENSE = {"block_count": 3, "context_length": 4096, "embedding_length": 45, "feed_forward_length": 53}
_DENSE |= _attention(head_count=6, head_count_kv=2, key_length=10, layer_norm_rms_epsilon=0.01) | {
    "rope.freq_base": 90.0
}
_MOE = _DENSE | _experts(count=12, used_count=3, feed_forward_length=19)
_BY_KEYS = _MOE | {"leading_dense_block_count": 1}
_BY_KEYS |= _experts(
    gating_func=2, weights_norm=True, weights_scale=1.7, group_count=3, group_used_count=2, shared_count=2
)
_LATENT = _BY_KEYS | {"rope.dimension_count": 6}
_LATENT |= _attention(kv_lora_rank=23, key_length_mla=17, value_length_mla=13, head_count=5, head_count_kv=1)
_LATENT |= _attention(key_length=29, value_length=23)
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 64}
_GEMMA = {
    "block_count": 5,
    "embedding_length_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "rope.freq_base_swa": 40.0,
}
_GEMMA |= _attention(sliding_window=7, sliding_window_pattern=[True, False, True, True, False], key_length_swa=6)
_GEMMA |= _attention(head_count_kv=[3, 1, 3, 3, 1])
_QKV_BIASES = "attn_q.bias attn_k.bias attn_v.bias"
_EXPERT_BIASES = "ffn_gate_exps.bias ffn_up_exps.bias ffn_down_exps.bias"

MODELS = {
    "llama": SmallModel(
        "llama",
        _DENSE
        | _attention(head_count=[6, 7, 3], head_count_kv=[2, 1, 3], value_length=7)
        | {"feed_forward_length": [53, 1, 70]},
        f"rope_freqs.weight {_QKV_BIASES} attn_output.bias ffn_up.bias ffn_gate.bias ffn_down.bias",
    ),
    "mixtral": SmallModel("llama", _MOE | {"rope.scaling.factor": 3.0}, "output"),
    "granitemoe": SmallModel(
        "granitemoe",
        _MOE | {"embedding_scale": 2.0, "residual_scale": 0.6, "attention.scale": 0.5, "logit_scale": 3.0},
        "ffn_up_shexp",
    ),
    "qwen3moe": SmallModel("qwen3moe", _MOE | _YARN),
    "qwen2moe": SmallModel("qwen2moe", _MOE | _experts(shared_feed_forward_length=33), f"output {_QKV_BIASES}"),
    "olmoe": SmallModel("olmoe", _MOE, "output"),
    "glm4moe": SmallModel(
        "glm4moe",
        _BY_KEYS | {"rope.dimension_count": 4, "attention.key_length": 11, "block_count": 4, "nextn_predict_layers": 1},
        f"exp_probs_b.bias attn_q_norm {_QKV_BIASES}",
    ),
    "gpt-oss": SmallModel(
        "gpt-oss",
        _MOE | _YARN | _attention(sliding_window=5, sliding_window_pattern=3),
        f"output {_QKV_BIASES} attn_output.bias ffn_gate_inp.bias {_EXPERT_BIASES}",
    ),
    "scout": SmallModel(
        "llama4", _MOE | {"interleave_moe_layer_step": 1, "attention.rope_pattern": [True, False, True]}
    ),
    "maverick": SmallModel(
        "llama4",
        _MOE | _experts(count=128, used_count=1) | {"interleave_moe_layer_step": 2, "block_count": 4},
        "rope_freqs.weight",
    ),
    "beam": SmallModel(
        "beam",
        _BY_KEYS
        | _attention(sliding_window=9, sliding_window_pattern=[False, True, True], temperature_length=4)
        | {"rope.freq_base_swa": 30.0, "final_logit_softcapping": 20.0},
        "exp_probs_b.bias",
    ),
    "deepseek2": SmallModel(
        "deepseek2",
        _LATENT
        | _YARN
        | _experts(gating_func=1, weights_norm=False)
        | _attention(temperature_scale=0.4, temperature_length=6),
    ),
    "deepseek3": SmallModel(
        "deepseek2",
        _LATENT | _YARN | {"rope.scaling.yarn_log_multiplier": 0.1, "attention.q_lora_rank": 21},
        "exp_probs_b.bias",
    ),
    "instella-moe": SmallModel("instella-moe", _LATENT | {"block_count": 4}, "exp_probs_b.bias"),
    "gemma4-moe": SmallModel(
        "gemma4", _MOE | _GEMMA, "rope_freqs.weight ffn_gate_up_exps ffn_down_exps.scale layer_output_scale"
    ),
    "gemma4-dense": SmallModel(
        "gemma4", _DENSE | _GEMMA | {"embedding_length_per_layer_input": 9, "attention.shared_kv_layers": 2}, "attn_v"
    ),
    "nemotron-puzzle": SmallModel(
        "nemotron_h_moe",
        _BY_KEYS
        | {"block_count": 5, "feed_forward_length": [0, 19, 0, 0, 7], "attention.head_count_kv": [0, 0, 3, 0, 0]}
        | {"moe_latent_size": 27}
        | _experts(used_count=[0, 5, 0, 0, 2], feed_forward_length=[0, 19, 0, 0, 7], shared_feed_forward_length=33)
        | _ssm(inner_size=42, time_step_rank=6, group_count=2, state_size=5, conv_kernel=3),
        "exp_probs_b.bias ssm_conv1d.bias",
    ),
    "qwen35moe": SmallModel(
        "qwen35moe",
        _MOE
        | {"attention.recurrent_layers": [True, False, True], "rope.dimension_count": 4}
        | _ssm(inner_size=66, time_step_rank=6, group_count=2, state_size=11, conv_kernel=5),
    ),
    "bailingmoe3": SmallModel(
        "bailingmoe3",
        _LATENT
        | {"attention.head_count_kv": [0, 1, 0], "kda.head_dim": 7, "kda.gate_lower_bound": -2.0, "ssm.conv_kernel": 4}
        | {"swiglu_clamp_exp": [0.0, 0.5, 0.0], "swiglu_clamp_shexp": [0.0, 0.9, 0.4]},
        "exp_probs_b.bias",
    ),
}


def widened(model, types):
    """The same model with rows that hold whole blocks, stored in those types."""
    sizes = {"embedding_length": 256, "moe_latent_size": 96, "embedding_length_per_layer_input": 32, "kda.head_dim": 32}
    sizes |= {"feed_forward_length": 96} | _experts(feed_forward_length=64, shared_feed_forward_length=256)
    sizes |= _attention(key_length=32, value_length=32, key_length_swa=16, q_lora_rank=96)
    sizes |= _attention(kv_lora_rank=64, key_length_mla=38, value_length_mla=32) | _ssm(inner_size=192, state_size=32)
    present = sizes.keys() & model.keys.keys()
    return model.but({key: (sizes[key] * np.sign(model.keys[key])).tolist() for key in present}, types=types)
