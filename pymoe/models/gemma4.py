"""Gemma 4: a dense network beside routed experts, each between norms of its own. The file says which parts exist."""

from dataclasses import replace

import numpy as np

from pymoe.checkpoints.names import DECODER, SANDWICH_NORMS, Keys, Names, decoder_keys, sliding_layers
from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.graph.attention import EVERYTHING, attend, remember
from pymoe.graph.functions import Rope, apply, join, rms
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge, projections, sliding
from pymoe.models.blocks.experts import dense, routed
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family, Variant

ASSISTANT = "gemma4-assistant"


def gemma4(net: Network) -> Value:
    h = net.embed() * net.width**0.5
    extra = _per_layer_inputs(net, h)
    caches: dict[bool, Value] = {}
    for layer in net.layers():
        h = _block(layer, h, _attention(layer, layer.norm("attn_norm", h), caches), extra)
    for local, cache in caches.items():
        net.graph.share(("cache", local), cache)
    return net.logits(h, cap=net.config.real("final_logit_softcapping", 0))


def assistant(net: Network, model: Value) -> tuple[Value, Matrix]:
    """The draft head of the model with those logits: its final state joined to the one to feed back, and its matrix.

    It runs at the last position in the model's cache, for the token after that.
    """
    table = model.graph.names["token_embd"].op.matrices[0]
    both = join(net.embed(table) * table.columns**0.5, net.graph.input(table.columns).named("input"))
    h = net.linear("nextn.pre_projection", both, net.width)
    for layer in net.layers(drafts=True):
        if not (cache := model.graph.shared.get(("cache", layer.is_local()))):
            raise ModelError(f"the model has no cache of the kind that the assistant's layer {layer.index} reads")
        q = layer.linear("attn_q", layer.norm("attn_norm", h)).heads(layer.heads)
        h = _block(layer, h, _read(layer, q, cache, replace(_rope(layer), shift=1)))
    state = net.norm("output_norm", h)
    return join(state, net.linear("nextn.post_projection", state, table.columns)), net.head


def _block(layer: Layer, h: Value, attended: Value, extra: Value | None = None) -> Value:
    h = h + layer.norm("post_attention_norm", attended)
    y = dense(layer, layer.norm("ffn_norm", h), "geglu")
    if "ffn_gate_inp" in layer:
        y = layer.norm("post_ffw_norm_1", y) + layer.norm("post_ffw_norm_2", _mixture(layer, h))
    h = h + layer.norm("post_ffw_norm", y)
    if extra:
        gated = apply("gelu", layer.linear("inp_gate", h, extra.width)) * extra.head(layer.index)
        h = h + layer.norm("post_norm", layer.linear("proj", gated, h.size))
    return (h * layer.vector("layer_output_scale", 1) if "layer_output_scale" in layer else h).named("out")


def _mixture(layer: Layer, h: Value) -> Value:
    u = rms(h, layer.network.epsilon, layer.vector("ffn_gate_inp.scale", h.size) * h.size**-0.5)
    return routed(layer, layer.norm("pre_ffw_norm_2", h), activation="geglu", router_input=u)


def _attention(layer: Layer, x: Value, caches: dict[bool, Value]) -> Value:
    """The last layers store nothing: they read the latest cache of their own kind, sliding or full."""
    config, local = layer.config, layer.is_local()
    width = config.integer("attention.key_length_swa", least=1) if local else layer.head_width
    rope = _rope(layer)
    stores = layer.index < config.layer_count - config.integer("attention.shared_kv_layers", 0)
    wanted = 1 if not stores else 3 if "attn_v" in layer or "attn_qkv" in layer else 2
    q, *stored = projections(layer, x, layer.heads * width, *[layer.kv_heads * width] * 2, wanted=wanted)
    if stored:
        k, v = stored[0].heads(layer.kv_heads), stored[-1].heads(layer.kv_heads)  # with no values, the keys serve
        window = sliding(layer) if local else EVERYTHING
        caches[local] = remember(rope(layer.norm("attn_k_norm", k)), rms(v, layer.network.epsilon), window)
    else:
        layer.ignore("attn_k", "attn_v", "attn_k_norm")
    if local not in caches:
        raise ModelError(f"{config.full_key('attention.shared_kv_layers')} leaves layer {layer.index} no cache to read")
    return _read(layer, q.heads(layer.heads), caches[local], rope)


def _read(layer: Layer, q: Value, cache: Value, rope: Rope) -> Value:
    """In sliding layers, an image's tokens may see each other both ways."""
    heads = attend(rope(layer.norm("attn_q_norm", q)), cache, scale=1, both_ways=layer.is_local())
    return merge(layer, heads.named("attn_heads"))


def _rope(layer: Layer) -> Rope:
    return rotary(layer, adjacent=False, local=layer.is_local(), divided=not layer.is_local())


def _per_layer_inputs(net: Network, h: Value) -> Value | None:
    """A small further embedding for each layer, as one head each."""
    width, layers = net.config.integer("embedding_length_per_layer_input", 0), net.config.layer_count
    if not width:
        return None
    looked_up = net.embed(net.matrix("per_layer_token_embd", net.embeddings.rows, layers * width)) * width**0.5
    projected = net.linear("per_layer_model_proj", h, layers * width).heads(layers) * net.width**-0.5
    return (net.norm("per_layer_proj_norm", projected) + looked_up) * 0.5**0.5


TENSORS: Names = {
    **DECODER,
    **SANDWICH_NORMS,
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
# Dividing a frequency by this stops its pair.
_STILL = 1e30


def full_layer(s: Settings) -> Settings:
    """The settings as full-attention layers see them. Newer configs list these layer by layer."""
    heads = s.count("num_global_key_value_heads", default=0) if s.flag("attention_k_eq_v", False) else 0
    full = s.but(
        head_dim=s.count("global_head_dim", default=s.head_size if "per_layer_config" in s else 512),
        num_key_value_heads=heads or s.count("num_key_value_heads"),
    )
    listed = s.section("per_layer_config")
    full_layers = [layer for layer, slides in enumerate(sliding_layers(s)) if not slides]
    own = (listed.section(name) for name in listed.values if name.isdecimal() and int(name) in full_layers)
    return full.but(**next((layer.values for layer in own), {}))


def keys(s: Settings) -> Keys:
    s.expect(hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention="vision")
    s.rope.section("sliding_attention").expect(rope_type="default")
    s.rope.section("full_attention").expect(rope_type=("default", "proportional"), factor=1)
    sliding, full = sliding_layers(s), full_layer(s)
    sharing = s.count("num_kv_shared_layers", default=0, most=s.layers)
    width = s.count("intermediate_size")
    widths = [width] * (s.layers - sharing) + [width * (1 + s.flag("use_double_wide_mlp", False))] * sharing
    heads = [(s if slides else full).count("num_key_value_heads") for slides in sliding]
    return decoder_keys(full) | {
        "feed_forward_length": widths if len(set(widths)) > 1 else widths[0],
        "attention.head_count_kv": heads if len(set(heads)) > 1 else heads[0],
        "attention.key_length_swa": s.head_size,
        "attention.value_length_swa": s.head_size,
        "attention.sliding_window": s.count("sliding_window"),
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": sharing,
        "rope.dimension_count_swa": s.head_size,
        "rope.freq_base": s.rope.section("full_attention").real("rope_theta"),
        "rope.freq_base_swa": s.rope.section("sliding_attention").real("rope_theta"),
        "embedding_length_per_layer_input": s.count("hidden_size_per_layer_input", default=0),
        "final_logit_softcapping": s.real("final_logit_softcapping", default=None),
    }


def proportional_divisors(s: Settings) -> np.ndarray:
    pairs = full_layer(s).head_size // 2
    turning = int(pairs * s.rope.section("full_attention").real("partial_rotary_factor", default=1))
    return np.where(np.arange(pairs) < turning, 1, _STILL)


CLASSES = ("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM")
OLLAMA = Variant(tensors={"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})
MARKERS = "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'
FAMILIES = [
    Family(
        "gemma4",
        gemma4,
        CLASSES,
        keys,
        TENSORS,
        rope_divisors=proportional_divisors,
        assistant=assistant,
        variants=(OLLAMA,),
        splitting_rule="gemma4",
        visible_tokens=MARKERS,
    )
]
