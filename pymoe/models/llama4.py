"""Llama 4 Scout and Maverick: chunked RoPE layers between NoPE layers, and routing that weights an expert's input."""

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, first_half, second_half, with_defaults
from pymoe.checkpoints.settings import Settings
from pymoe.graph.functions import rms, tempered
from pymoe.graph.values import Value
from pymoe.graph.window import Window
from pymoe.models.blocks.attention import merge, mix, project
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import llama3_divisors, rotary
from pymoe.models.family import Family

# The file has no key for these.
CHUNK, TEMPERATURE = 8192, 0.1
MAVERICK_EXPERTS = 128

ROUTER = Router("sigmoid", renormalize=False, weights_input=True)


def llama4(net: Network) -> Value:
    step = net.config.integer("interleave_moe_layer_step")
    h = net.embed()
    for layer in net.layers():
        h = h + merge(layer, _attention(layer, layer.norm("attn_norm", h)))
        x = layer.norm("ffn_norm", h)
        has_experts = step and (layer.index + 1) % step == 0
        h = (h + (routed(layer, x, ROUTER) + shared(layer, x) if has_experts else dense(layer, x))).named("out")
    return net.logits(h)


def _attention(layer: Layer, x: Value) -> Value:
    config = layer.config
    q, k, v = project(layer, x)
    chunk = CHUNK if config.integer("attention.sliding_window", CHUNK) else 0
    if not layer.integer("attention.rope_pattern", not chunk or layer.is_local(period=4)):
        return mix(layer, tempered(q, TEMPERATURE, CHUNK, shift=1), k, v)
    rope = rotary(layer, adjacent=True)
    q, k = rope(q), rope(k)
    # Maverick has no norm here, which only Ollama's files say. In others, its number of experts tells it from Scout.
    if config.flag("use_qk_norm", config.integer("expert_count", 0) != MAVERICK_EXPERTS):
        q, k = rms(q, layer.network.epsilon), rms(k, layer.network.epsilon)
    return mix(layer, q, k, v, Window(chunk, chunked=True))


TENSORS: Names = {
    **DECODER,
    "mlp.experts.gate_up_proj": {
        "ffn_gate_exps.weight": lambda weight, s: first_half(weight.transposed(), s),
        "ffn_up_exps.weight": lambda weight, s: second_half(weight.transposed(), s),
    },
    "mlp.experts.down_proj": {"ffn_down_exps.weight": lambda weight, s: weight.transposed()},
}


def keys(s: Settings) -> Keys:
    step = s.count("interleave_moe_layer_step", default=1, least=1)
    # With no key for the norm, readers go by the number of experts, which tells Maverick from Scout.
    s.expect(use_qk_norm=s.experts != MAVERICK_EXPERTS, attention_chunk_size=8192, floor_scale=8192, attn_scale=0.1)
    s.expect(moe_layers=list(range(step - 1, s.layers, step)))
    if s.entries("no_rope_layers", []):
        rotates = [bool(entry) for entry in s.per_layer("no_rope_layers", 0, 1)]
    else:
        interval = s.count("no_rope_layer_interval", default=4, least=1)
        rotates = [(layer + 1) % interval != 0 for layer in range(s.layers)]
    chunked = "chunked_attention" in s.entries("layer_types", ["chunked_attention"])
    return decoder_keys(s, ("llama3",)) | {
        "feed_forward_length": s.count("intermediate_size_mlp"),
        "expert_feed_forward_length": s.count("intermediate_size"),
        "interleave_moe_layer_step": step,
        "attention.rope_pattern": rotates,
        "attention.sliding_window": None if chunked else 0,
    }


FAMILIES = [
    Family(
        "llama4",
        llama4,
        ("Llama4ForConditionalGeneration", "Llama4ForCausalLM"),
        keys,
        TENSORS,
        complete=with_defaults(rope_theta=5e5),
        rename=lambda name, s: name.replace(".feed_forward.", ".mlp."),
        rope_divisors=llama3_divisors,
        splitting_rule="llama4",
        telling_expert_count=MAVERICK_EXPERTS,
        experts_by_input=True,
    )
]
