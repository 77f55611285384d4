"""The settings of the small reference models that `make.py` writes."""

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
QWEN4 = DELTA | {"hc_lowrank": 12, "indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 8}
QWEN4 |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
QWEN4 |= {"rope_parameters": SECTIONS | {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}}
QWEN4_MOE = QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 20, "output_gate_type": "sigmoid"}
QWEN4_MOE |= {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
QWEN4_MOE |= {"eos_token_id": 25}
BLOCKS = {"moe_layer_freq": [0, 1, 1], "hidden_act": "swigluoai", "n_shared_experts": 1, "scoring_func": "sigmoid"}
BLOCKS["sparse_attention_config"] = {
    "sparse_attention_freq": [0, 1, 1],
    "sparse_num_index_heads": 2,
    "sparse_index_dim": 16,
    "sparse_block_size": 4,
    "sparse_topk_blocks": 3,
    "sparse_local_block": 1,
}
SHARED_PICKS = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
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
    "qwen4exp": ("Qwen4ExpForCausalLM", QWEN4_MOE),
    "qwen4moe": ("Qwen4MoeForConditionalGeneration", QWEN4_MOE),
    "qwen4": ("Qwen4ForConditionalGeneration", QWEN4),
    "mellum": (
        "MellumForCausalLM",
        EXPERTS
        | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "head_dim": 12}
        | {
            "rope_parameters": {
                "full_attention": YARN | {"partial_rotary_factor": 1.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            }
        },
    ),
    "hy_v3": (
        "HYV3ForCausalLM",
        EXPERTS | {"head_dim": 12, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    ),
    "hy_v4": ("HYV4ForCausalLM", LATENT | INDEX | SHARED_PICKS | {"swiglu_limit": 1.0, "hc_magnitude": 1.5}),
    "minimax-m3": (
        "MiniMaxM3SparseForConditionalGeneration",
        BLOCKS
        | {"num_hidden_layers": 3, "num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 12, "rotary_dim": 6}
        | {"intermediate_size": 24, "shared_intermediate_size": 24, "dense_intermediate_size": 48}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}},
    ),
    "mistral-large4": (
        "MistralLarge4ForConditionalGeneration",
        {key: value for key, value in LATENT.items() if key != "q_lora_rank"}
        | INDEX
        | SHARED_PICKS
        | {"no_rope_layers": [1, 0, 1], "kv_source_layers": [0, 1, 0], "final_logit_softcapping": 3.0},
    ),
}
_MTP = {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
_ON_STREAMS = _MTP | {"e_proj": "mtp.fc_embedding", "h_proj": "mtp.fc_hidden"}
_ON_STREAMS |= {"hyper_connection_mixer": "mtp.hyper_connection_mixer"}
_AS_A_LAYER = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "final_layernorm"}
#: The models with a draft head: its layer's settings, that layer's published name, and those of its other parts.
HEADS = {
    "qwen4moe": (
        {"layer_types": ["full_attention"], "ple_layer_ids": []},
        "mtp.layers.0.",
        _ON_STREAMS,
    ),
    "qwen4": ({"layer_types": ["full_attention"]}, "mtp.layers.0.", _ON_STREAMS),
    "mellum": (
        {"layer_types": ["sliding_attention"]},
        "mtp.layers.0.",
        _MTP | {"eh_proj": "mtp.fc", "post_norm": "mtp.norm"},
    ),
    "hy_v3": (
        {"mlp_layer_types": ["sparse"]},
        "model.layers.2.",
        {part: f"model.layers.2.{name}" for part, name in _AS_A_LAYER.items()},
    ),
}
#: The rest have 48 tokens. This one pools 128 positions at a time.
LENGTHS = {"deepseek4": 160}
#: For the tokens, where the first seed brings two choices so near a tie that rounding decides.
SEEDS = {"glm-dsa": 7, "hy_v4": 1, "mistral-large4": 1}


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
    "qwen4moe": {"layer_types": DELTA["layer_types"], "mtp_num_hidden_layers": 1},
    "qwen4": {"layer_types": DELTA["layer_types"], "mtp_num_hidden_layers": 1},
    "mellum": {"num_nextn_predict_layers": 1},
    "hy_v3": {"num_nextn_predict_layers": 1},
    "minimax-m3": BLOCKS,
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
#: The same Mistral Large 4 in Mistral's own params.json, which is all that llama.cpp's converter reads of it.
MISTRAL_PARAMETERS = {"dim": 32, "n_layers": 3, "n_heads": 4, "n_kv_heads": 4, "hidden_dim": 48, "vocab_size": 320}
MISTRAL_PARAMETERS |= {
    key: LATENT[key] for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
}
MISTRAL_PARAMETERS |= {
    "norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 4096,
    "softmax_tanh_gating": 3.0,
    "nope": "rope,nope,rope",
    "kv_sharing": {"source_layers_str": "0,1,0"},
    "yarn": {"factor": 2048.0, "original_max_position_embeddings": 512, "beta": 32, "alpha": 1, "apply_scale": False},
    "dsa": {
        "n_heads": 12,
        "head_dim": 16,
        "topk": 16,
        "sharing": "full,shared,full",
        "match_nope": True,
        "ssmax_scaling": True,
    },
    "moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "expert_hidden_dim": 24,
        "num_shared_experts": 1,
        "first_k_dense_replace": 1,
    },
}

_QWEN4_SIZES = {"num_attention_heads": 16, "head_dim": 256, "hc_lowrank": 320, "linear_num_key_heads": 16}
_QWEN4_SIZES |= {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN4_SIZES |= {"indexer_head_dim": 256, "indexer_budget": 2048}
_QWEN4_SIZES |= {"rope_parameters": SECTIONS | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}}
_WIDE_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 2048}
_WIDE_BLOCKS = {"sparse_num_index_heads": 4, "sparse_index_dim": 128, "sparse_block_size": 128, "sparse_topk_blocks": 2}
#: The published heads and numbers of experts, to put in place of the small ones. The other widths stay small.
#: MiniMax-M3 picks 2 blocks, not 16, so that a few hundred tokens give it a choice.
PUBLISHED_SIZES = {
    "qwen4moe": _QWEN4_SIZES | {"indexer_n_heads": 4, "num_experts": 512, "num_experts_per_tok": 10},
    "qwen4": _QWEN4_SIZES | {"indexer_n_heads": 16},
    "mellum": {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "sliding_window": 128}
    | {"num_experts": 64, "num_experts_per_tok": 8},
    "hy_v3": {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    | {"num_experts": 192, "num_experts_per_tok": 8},
    "hy_v4": _WIDE_LATENT
    | {"num_attention_heads": 32, "num_key_value_heads": 32, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"index_n_heads": 16, "n_routed_experts": 256, "num_experts_per_tok": 8},
    "minimax-m3": {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "rotary_dim": 64}
    | {"num_local_experts": 128, "num_experts_per_tok": 4}
    | {"sparse_attention_config": BLOCKS["sparse_attention_config"] | _WIDE_BLOCKS},
    "mistral-large4": _WIDE_LATENT
    | {"num_attention_heads": 64, "num_key_value_heads": 64, "qk_nope_head_dim": 64, "v_head_dim": 128}
    | {"index_n_heads": 32, "n_routed_experts": 128, "num_experts_per_tok": 4},
}
