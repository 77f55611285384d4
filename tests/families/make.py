"""Make small reference models: random weights, transformers' logits in float32, and llama.cpp's conversion.

    python tests/families/make.py path/to/llama.cpp qwen3next

To add a family, give it a line in `CASES`. It needs the extra `torch`, and what llama.cpp's converter needs.
"""

import copy
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))
from golden_checkpoints import unpack_checkpoint  # noqa: E402

BASE = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
BASE |= {
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2, "head_dim": 16}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 20, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
LATENT |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "num_key_value_heads": 4}
SECTIONS = {"rope_type": "default", "rope_theta": 1000.0, "mrope_interleaved": True}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 512}
YARN |= {"partial_rotary_factor": 0.5}
LOCAL = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 12, "head_dim": 12}
LOCAL |= {"shared_expert_intermediate_size": 48}
INDEX = {"index_n_heads": 12, "index_head_dim": 16, "index_topk": 16}
STEP = {
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "partial_rotary_factors": [0.5, 1.0, 0.5],
}
STEP |= {
    "rope_theta": [500.0, 100.0, 500.0],
    "moe_layers_enum": "1,2",
    "attention_other_setting": {"num_attention_heads": 6},
}
STEP |= {
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "low_freq_factor": 1.0,
        "high_freq_factor": 8.0,
    }
}
V4 = {"compress_ratios": [0, 4, 128], "num_hash_layers": 1, "qk_rope_head_dim": 8, "rope_theta": 100.0}
V4 |= {
    "rope_scaling": {
        "type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 512,
        "beta_fast": 32,
        "beta_slow": 1,
    }
}
DELTA_GATES = {
    "linear_attn_config": {"head_dim": 8, "num_heads": 4, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
}
#: The class, and its settings. Those of a model that also sees go in its `text_config`.
CASES = {
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 12}),
    "qwen35": (
        "Qwen3_5ForCausalLM",
        DELTA | {"rope_parameters": SECTIONS | {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}},
    ),
    "qwen3next": ("Qwen3NextForCausalLM", DELTA | EXPERTS | {"shared_expert_intermediate_size": 20}),
    "qwen3vlmoe": (
        "Qwen3VLMoeForConditionalGeneration",
        EXPERTS | {"head_dim": 12, "rope_parameters": SECTIONS | {"mrope_section": [2, 2, 2]}},
    ),
    "granitehybrid": (
        "GraniteMoeHybridForCausalLM",
        {
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 20,
        }
        | {
            "mamba_n_heads": 8,
            "mamba_d_head": 8,
            "mamba_d_state": 12,
            "mamba_chunk_size": 16,
            "position_embedding_type": "nope",
        }
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    "minimax-m2": (
        "MiniMaxM2ForCausalLM",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "head_dim": 12,
            "rotary_dim": 6,
            "partial_rotary_factor": 0.5,
        },
    ),
    "lfm2moe": (
        "Lfm2MoeForCausalLM",
        EXPERTS | {"num_hidden_layers": 3, "num_dense_layers": 1, "layer_types": ["conv", "full_attention", "conv"]},
    ),
    "ernie4_5-moe": (
        "Ernie4_5_MoeForCausalLM",
        {
            "moe_num_experts": 6,
            "moe_k": 2,
            "intermediate_size": 96,
            "moe_intermediate_size": 24,
            "num_hidden_layers": 3,
        },
    ),
    "mistral4": ("Mistral4ForCausalLM", LATENT),
    "bailingmoe2": (
        "Glm4MoeForCausalLM",
        {
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "head_dim": 8,
            "use_qk_norm": True,
        }
        | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5},
    ),
    "glm-flash": ("Glm4MoeLiteForCausalLM", LATENT),
    "laguna": (
        "LagunaForCausalLM",
        EXPERTS
        | {"num_hidden_layers": 3, "head_dim": 16, "sliding_window": 12, "shared_expert_intermediate_size": 20}
        | {
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
            "moe_routed_scaling_factor": 2.5,
        }
        | {"num_attention_heads_per_layer": [4, 6, 6]}
        | {
            "rope_parameters": {
                "full_attention": YARN,
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
            }
        },
    ),
    "kimi-linear": (
        "KimiLinearForCausalLM",
        {"num_experts": 6, "num_experts_per_token": 2, "moe_intermediate_size": 24, "num_key_value_heads": 4}
        | {"kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
        | {"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 8, "linear_num_heads": 4},
    ),
    "mimo2": (
        "MiMoV2FlashForCausalLM",
        {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 24, "v_head_dim": 16}
        | {"num_hidden_layers": 3, "sliding_window": 12, "num_key_value_heads": 1},
    ),
    "flint": ("FlintForCausalLM", EXPERTS | LOCAL | {"mlp_only_layers": [0]}),
    "kolibri1": ("Kolibri1ForCausalLM", EXPERTS | LOCAL),
    "step35": (
        "Step3p7ForConditionalGeneration",
        STEP
        | {"num_hidden_layers": 3, "head_dim": 16, "sliding_window": 12, "moe_router_scaling_factor": 2.5}
        | {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "share_expert_dim": 20}
        | {"swiglu_limits": [0, 0.7, 0], "swiglu_limits_shared": [0.9, 0, 0.5]},
    ),
    "glm-dsa": (
        "GlmMoeDsaForCausalLM",
        LATENT
        | INDEX
        | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "indexer_types": ["full", "shared", "full"]},
    ),
    "glm5-next": (
        "Glm5NextForConditionalGeneration",
        LATENT
        | INDEX
        | DELTA_GATES
        | {"num_hidden_layers": 3, "qk_rope_head_dim": 0, "index_kpool": 4, "swiglu_limit": 1.0}
        | {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
        | {"indexer_types": ["full", "full", "shared"], "mlp_layer_types": ["dense", "sparse", "sparse"]},
    ),
    "deepseek4": (
        "DeepseekV4ForCausalLM",
        V4
        | INDEX
        | {"num_hidden_layers": 3, "head_dim": 24, "num_key_value_heads": 1, "q_lora_rank": 20, "sliding_window": 12}
        | {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 32}
        | {"o_groups": 2, "o_lora_rank": 12, "swiglu_limit": 1.0, "compress_rope_theta": 500.0},
    ),
    "qwen4exp": (
        "Qwen4ExpForCausalLM",
        DELTA
        | EXPERTS
        | {"shared_expert_intermediate_size": 20, "hc_lowrank": 12, "output_gate_type": "sigmoid"}
        | {"rope_parameters": SECTIONS | {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}}
        | {
            "indexer_n_heads": 12,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 8,
            "indexer_budget": 16,
            "indexer_compress_ratio": 4,
        }
        | {
            "ple_layer_ids": [1],
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 50,
            "split_ngram_parts": 4,
            "eos_token_id": 25,
        },
    ),
}
#: The rest have 48 tokens. This one pools 128 positions at a time.
LENGTHS = {"deepseek4": 160}
#: For the tokens, where the first seed brings two choices so near a tie that rounding decides.
SEEDS = {"glm-dsa": 7}


#: What published checkpoints say in config.json, and the converter expects, where transformers now saves another form.
PUBLISHED = {
    "granitehybrid": {"layer_types": ["mamba", "attention"]},
    "kimi-linear": {"first_k_dense_replace": 1, "moe_router_activation_func": "sigmoid"}
    | {"linear_attn_config": {"full_attn_layers": [2], "head_dim": 8, "num_heads": 4, "short_conv_kernel_size": 4}},
    "step35": STEP | {"num_attention_groups": 2, "moe_num_experts": 6, "moe_top_k": 2, "norm_expert_weight": True},
    "glm5-next": DELTA_GATES | {"first_k_dense_replace": 1, "mla_use_nope": True},
    "flint": {"no_rope_layer_indices": [0], "scoring_func": "sigmoid"},
    "deepseek4": V4,
    "qwen4exp": {"layer_types": DELTA["layer_types"]},
    "glm-flash": {"first_k_dense_replace": 1},
    "bailingmoe2": {
        "architectures": ["BailingMoeV2ForCausalLM"],
        "model_type": "bailing_moe",
        "score_function": "sigmoid",
        "num_nextn_predict_layers": 0,
    }
    | {
        "num_experts": 6,
        "num_shared_experts": 1,
        "moe_shared_expert_intermediate_size": 24,
        "partial_rotary_factor": 0.5,
    },
    "mimo2": {"swa_head_dim": 24, "swa_v_head_dim": 16, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
    | {"topk_method": "noaux_tc", "layernorm_epsilon": 1e-5},
}
V4_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc": "hc_head", "attn.norm": "attn.kv_norm"}
BAILING_NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "o_proj": "dense",
    "q_proj": "query_key_value",
}
BAILING_NAMES |= {"q_norm": "query_layernorm", "k_norm": "key_layernorm", "e_score_correction_bias": "expert_bias"}


FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]) / 16


def as_fp4(weight):
    """Codes and exponents, for a matrix that holds only the values of `FP4`."""
    codes = (weight[..., None] == FP4).byte().argmax(-1).byte()
    exponents = torch.full((len(weight), weight.shape[1] // 32), 123, dtype=torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8), exponents.view(torch.float8_e8m0fnu)


def as_published(case, folder):
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    if case == "qwen3vlmoe":
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    if case == "bailingmoe2":  # transformers has no class for it, but GLM-4.5's computes the same
        for name in [name for name in tensors if "q_proj" in name]:
            tensors[name] = torch.cat([tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
        tensors = {
            ".".join(BAILING_NAMES.get(word, word) for word in name.split(".")): t for name, t in tensors.items()
        }
    if case == "kimi-linear":
        tensors = {name.replace("0.block_sparse_moe", "0.mlp"): tensor for name, tensor in tensors.items()}
    if case == "mistral4":
        config = {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "text_config": config,
        }
        del config["text_config"]["architectures"]
    if case == "mimo2":
        rope = config.pop("rope_parameters")
        config |= {
            "rope_theta": rope["full_attention"]["rope_theta"],
            "swa_rope_theta": rope["sliding_attention"]["rope_theta"],
        }
        config["rope_parameters"] = rope["full_attention"]
        config["hybrid_layer_pattern"] = [int(kind == "sliding_attention") for kind in config.pop("layer_types")]
    if case == "step35":
        tensors = {name: tensor for name, tensor in tensors.items() if "vision" not in name and "vit_" not in name}
        config = config["text_config"] | {"architectures": ["Step3p5ForCausalLM"]}
    if case == "deepseek4":
        for saved, published in V4_NAMES.items():
            tensors = {name.replace(saved, published): tensor for name, tensor in tensors.items()}
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name], tensors[name.replace("weight", "scale")] = as_fp4(tensors[name])
    if case in ("step35", "deepseek4"):
        for key in ("rope_parameters", "per_layer_config", "partial_rotary_factor"):
            config.get("text_config", config).pop(key, None)
    config.get("text_config", config).update(copy.deepcopy(PUBLISHED.get(case, {})))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def random_model(name, settings):
    kind, settings = getattr(transformers, name), copy.deepcopy(settings)
    if "Conditional" in name:
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
        vision |= {"deepstack_visual_indexes": [], "patch_size": 2, "num_position_embeddings": 4}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "projection_intermediate_size": 8}
        config = kind.config_class(text_config=BASE | settings, vision_config=vision)
    else:
        config = kind.config_class(**BASE | settings)
    torch.manual_seed(0)
    model = kind(config).eval()
    for key, tensor in model.state_dict().items():
        if "tid2eid" in key:
            tensor.copy_(torch.rand(len(tensor), 6).argsort()[:, :2])
        elif "DeepseekV4" in name and ".experts." in key:
            tensor.copy_(FP4[torch.randint(16, tensor.shape)])
        elif tensor.is_floating_point():
            noise = torch.randn(tensor.shape)
            spread = 1 if "embed" in key else tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.2
            tensor.copy_((noise * spread + (tensor if tensor.ndim == 1 and "norm" in key else 0)).bfloat16())
    return model


def convert(llama_cpp, folder, out):
    """The converter knows tokenizers by their hashes, so it is told what this tiny one is."""
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    import conversion.base
    import convert_hf_to_gguf

    write = conversion.base.ModelBase.write
    # For these it needs config.json as it is published, and falls back to that if transformers fails to read it.
    reader = None if folder.name in ("step35", "qwen4exp") else transformers.AutoConfig

    def with_our_vocabulary(self):
        self.get_vocab_base_pre, self.set_vocab = lambda _: "qwen2", self._set_vocab_gpt2
        write(self)

    sys.argv = ["convert", str(folder), "--outfile", str(out), "--outtype", "bf16", "--no-lazy"]
    sys.argv += ["--no-mtp"] * (folder.name in ("qwen35", "qwen3next", "qwen4exp"))
    with patch("conversion.base.ModelBase.write", with_our_vocabulary), patch("conversion.base.AutoConfig", reader):
        convert_hf_to_gguf.main()


def pack(folder, out):
    """In the form that `unpack_checkpoint` reads."""
    weights, pool = (folder / "model.safetensors").read_bytes(), (out / "model.gguf").read_bytes()
    start = 8 + int.from_bytes(weights[:8], "little")
    entries = [entry for entry in json.loads(weights[8:start]).values() if "data_offsets" in entry]
    parts = [weights[start + first : start + end] for first, end in sorted(entry["data_offsets"] for entry in entries)]
    size, runs = len(pool), []
    for part in [weights[:start], *parts]:
        pool += b"" if part in pool else part
        runs.append((pool.index(part), pool.index(part) + len(part)))
    files = {name: (folder / name).read_bytes() for name in ("config.json", "tokenizer.json", "tokenizer_config.json")}
    files |= {"extra": pool[size:], "sha256": hashlib.sha256(weights).digest()}
    np.savez_compressed(out / "checkpoint.npz", runs=runs, **{k: np.frombuffer(v, np.uint8) for k, v in files.items()})


def make(llama_cpp, case):
    model, out = random_model(*CASES[case]), HERE / case
    tokens = np.random.default_rng(SEEDS.get(case, 0)).integers(20, 300, LENGTHS.get(case, 48))
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        logits = model(torch.tensor(tokens)[None]).logits[0].numpy()
        model.bfloat16().save_pretrained(folder := Path(scratch, case))
        as_published(case, folder)
        for file in unpack_checkpoint("qwen3moe", Path(scratch, "other")).glob("tokenizer*"):
            shutil.copy(file, folder)
        out.mkdir(exist_ok=True)
        convert(llama_cpp, folder, out / "model.gguf")
        pack(folder, out)
    np.savez_compressed(out / "expected.npz", tokens=tokens, logits=logits)


if __name__ == "__main__":
    llama_cpp, *cases = sys.argv[1:]
    for case in cases or CASES:
        make(llama_cpp, case)
