"""Llama 3, Mixtral and SmolVLM: the standard decoder."""

from pymoe.checkpoints.names import (
    ADJACENT_ROTATION,
    DECODER,
    MIXTRAL_EXPERTS,
    Keys,
    Names,
    decoder_keys,
    with_defaults,
)
from pymoe.checkpoints.settings import Settings
from pymoe.files.config import Config
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention
from pymoe.models.blocks.experts import dense, routed
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import llama3_divisors, rotary
from pymoe.models.family import Family, Variant


def llama(net: Network) -> Value:
    feed_forward = routed if net.config.integer("expert_count", 0) else dense
    h = net.embed()
    for layer in net.layers():
        h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=True))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h))).named("out")
    return net.logits(h)


TENSORS: Names = {
    **DECODER,
    **ADJACENT_ROTATION,
    **MIXTRAL_EXPERTS,
}


def keys(s: Settings) -> Keys:
    # The architecture has no sliding window, and needs none while the context fits in it.
    context = s.count("max_position_embeddings")
    return decoder_keys(s, ("linear", "yarn", "llama3")) | {
        "context_length": min(context, s.count("sliding_window", default=0) or context)
    }


def _is_unnamed_llama3(config: Config, _: object) -> bool:
    is_unnamed = config.metadata.get("tokenizer.ggml.pre") in (None, "", "default")
    return is_unnamed and config.integer("vocab_size", 0) == 128256


#: The first files of Llama 3, which Ollama still serves, name no splitting rule.
EARLY_LLAMA3 = Variant(applies=_is_unnamed_llama3, splitting_rule="llama-bpe")
FAMILIES = [
    Family("llama", llama, ("LlamaForCausalLM",), keys, TENSORS, rope_divisors=llama3_divisors),
    Family(
        "llama",
        llama,
        ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"),
        keys,
        TENSORS,
        with_defaults(num_attention_heads=32, rms_norm_eps=1e-6),
        lambda name, s: "" if name.startswith("connector.") else name.removeprefix("text_model."),
        rope_divisors=llama3_divisors,
    ),
    Family(
        "llama",
        llama,
        ("MixtralForCausalLM",),
        keys,
        TENSORS,
        with_defaults(rope_theta=1e6),
        rope_divisors=llama3_divisors,
        variants=(EARLY_LLAMA3,),
    ),
]
