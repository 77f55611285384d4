"""DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash and Mistral Small 4: latent attention, with routed and shared experts."""

from dataclasses import replace
from functools import partial

from pymoe.checkpoints.names import GLM_TOKENS, Keys
from pymoe.checkpoints.settings import Settings
from pymoe.files.config import Config
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.decoder import stacked
from pymoe.models.blocks.drafts import DRAFT_HEAD, own_embedding
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.latent import LATENT_DECODER, latent_attention, latent_keys
from pymoe.models.blocks.network import Layer
from pymoe.models.family import Family, Variant


def _block(layer: Layer, h: Value, groups_by_maximum: bool = True) -> Value:
    """DeepSeek-V2's softmax router rates a group by its best expert; every other router by its best two."""
    h = h + merge(layer, latent_attention(layer, layer.norm("attn_norm", h)))
    router = Router.from_keys(layer.config, "sigmoid" if "exp_probs_b.bias" in layer else "softmax")
    router = replace(router, groups_by_maximum=groups_by_maximum and router.scoring == "softmax")
    x = layer.norm("ffn_norm", h)
    if layer.index < layer.config.integer("leading_dense_block_count", 0):
        return (h + dense(layer, x)).named("out")
    y = routed(layer, x, router)
    return (h + (y + shared(layer, x) if layer.config.integer("expert_shared_count", 1) else y)).named("out")


def _draft_block(layer: Layer, h: Value) -> Value:
    return layer.draft_norm(_block(layer, h))


TENSORS = {**LATENT_DECODER, **DRAFT_HEAD}


def text_only(name: str, s: Settings) -> str:
    return "" if name.startswith("mm_projector.") else own_embedding(name, s)


def mistral_keys(s: Settings) -> Keys:
    s.expect(model_type="mistral4")
    return latent_keys(s, "softmax") | {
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
V3_CLASSES = "DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration"
FORWARD = partial(stacked, _block)
FAMILIES = [
    Family(
        "mistral4",
        partial(stacked, partial(_block, groups_by_maximum=False)),
        ("Mistral4ForCausalLM", "Mistral3ForConditionalGeneration"),
        mistral_keys,
        {**LATENT_DECODER, "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight"},
        variants=(MISTRAL_TEMPERATURE,),
    ),
    Family("deepseek2", FORWARD, ("DeepseekV2ForCausalLM",), partial(latent_keys, scoring="softmax"), LATENT_DECODER),
    Family("deepseek2", FORWARD, V3_CLASSES, latent_keys, TENSORS, rename=text_only, draft_block=_draft_block),
    # The last of an architecture is the one that runs its files, draft heads included.
    Family(
        "deepseek2",
        FORWARD,
        ("Glm4MoeLiteForCausalLM",),
        latent_keys,
        TENSORS,
        flash_settings,
        own_embedding,
        _draft_block,
        variants=VARIANTS,
        special_tokens=GLM_TOKENS,
        splitting_rule="glm4",
    ),
]
