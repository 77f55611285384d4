"""DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash and Mistral Small 4: latent attention, with routed and shared experts."""

from dataclasses import replace
from functools import partial

from pymoe.checkpoints.names import DECODER, DRAFT_HEAD, Keys, Names, decoder_keys, router_keys
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight, stack
from pymoe.files.config import Config
from pymoe.graph.values import Value
from pymoe.models import glm4
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.decoder import stacked
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.latent import latent_attention
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.family import Family, Variant


def deepseek(net: Network) -> Value:
    return stacked(_block, net)


def _block(layer: Layer, h: Value) -> Value:
    h = h + merge(layer, latent_attention(layer, layer.norm("attn_norm", h)))
    x = layer.norm("ffn_norm", h)
    if layer.index < layer.config.integer("leading_dense_block_count", 0):
        return (h + dense(layer, x)).named("out")
    router = Router.from_keys(layer.config, "sigmoid" if "exp_probs_b.bias" in layer else "softmax")
    return (h + (routed(layer, x, router) + shared(layer, x))).named("out")


def head_parts(expansion: Weight, s: Settings, keys: bool) -> Weight:
    """Each head's rows of the matrix that expands the latent: first those of its key, then those of its value."""
    key_size, value_size = s.count("qk_nope_head_dim"), s.count("v_head_dim")
    if expansion.height != s.heads * (key_size + value_size):
        raise ValueError("the heads do not add up")
    offset, size = (0, key_size) if keys else (key_size, value_size)
    starts = range(offset, expansion.height, key_size + value_size)
    return stack([expansion.rows(slice(start, start + size)) for start in starts])


TENSORS: Names = {
    **DECODER,
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": {
        "attn_k_b": lambda weight, s: head_parts(weight, s, keys=True).transposed(),
        "attn_v_b": lambda weight, s: head_parts(weight, s, keys=False),
    },
}


def keys(s: Settings, scoring: str = "sigmoid") -> Keys:
    s.expect(moe_layer_freq=1, rope_interleave=True)
    rank, rotated = s.count("kv_lora_rank"), s.count("qk_rope_head_dim")
    if mscale := s.rope.real("mscale_all_dim", default=0):
        s.rope.expect(mscale=mscale)
    if s.text("topk_method", default="") == "greedy":
        s = s.but(n_group=1, topk_group=1)
    return {
        **decoder_keys(s),
        **router_keys(s, scoring),
        "expert_shared_count": s.count("n_shared_experts", "num_shared_experts", default=0),
        "attention.q_lora_rank": s.count("q_lora_rank", default=0),
        "attention.kv_lora_rank": rank,
        "attention.key_length_mla": s.count("qk_nope_head_dim") + rotated,
        "attention.value_length_mla": s.count("v_head_dim"),
        # These three describe the cache, which has one head.
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "rope.dimension_count": rotated,
        "rope.scaling.yarn_log_multiplier": 0.1 * mscale or None,
    }


def mistral_keys(s: Settings) -> Keys:
    s.expect(model_type="mistral4")
    return keys(s, "softmax") | {
        "attention.temperature_scale": s.rope.real("llama_4_scaling_beta", default=None),
        "attention.temperature_length": s.rope.count("original_max_position_embeddings", default=None),
    }


def flash_settings(s: Settings) -> Settings:
    return s.but(first_k_dense_replace=s.count("first_k_dense_replace", default=1))


def _groups(groups: int, used: int, **sizes: int) -> Variant:
    """Files from early converters leave out the router's groups, so only a model's sizes tell that it has some."""

    def applies(config: Config, _: object) -> bool:
        return all(config.integer(key, 0) == size for key, size in sizes.items())

    return Variant(applies=applies, defaults={"expert_group_count": groups, "expert_group_used_count": used})


VARIANTS = (
    _groups(8, 3, block_count=60, embedding_length=5120, expert_count=160),  # DeepSeek-V2 and V2.5
    _groups(8, 4, block_count=61, embedding_length=7168, expert_count=256, vocab_size=129280),  # V3 and R1
    # Ollama's GLM-4.7-Flash has the cache's widths under these keys, and the heads' under the plain ones.
    Variant(
        "glm4moelite",
        keys={"attention.key_length_mla": None, "attention.value_length_mla": None},
        splitting_rule="glm4",
    ),
)
#: llama.cpp's converter leaves out the scaling of queries past the original context.
MISTRAL_TEMPERATURE = Variant(defaults={"attention.temperature_scale": 0.1})
_GLM = glm4.FAMILIES[0]
FAMILIES = [
    Family(
        "mistral4",
        deepseek,
        ("Mistral4ForCausalLM", "Mistral3ForConditionalGeneration"),
        mistral_keys,
        {**TENSORS, "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight"},
        variants=(MISTRAL_TEMPERATURE,),
    ),
    Family("deepseek2", deepseek, ("DeepseekV2ForCausalLM",), partial(keys, scoring="softmax"), TENSORS),
    Family("deepseek2", deepseek, ("DeepseekV3ForCausalLM",), keys, TENSORS),
    # The last of an architecture is the one that runs its files, draft heads included.
    replace(
        _GLM,
        architecture="deepseek2",
        forward=deepseek,
        classes=("Glm4MoeLiteForCausalLM",),
        keys=keys,
        tensors={**TENSORS, **DRAFT_HEAD},
        complete=flash_settings,
        draft_block=lambda layer, h: layer.draft_norm(_block(layer, h)),
        variants=VARIANTS,
    ),
]
