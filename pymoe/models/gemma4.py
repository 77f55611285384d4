"""Gemma 4: a dense network beside routed experts, each between norms of its own. The file says which parts exist."""

from pymoe.blocks.attention import merge, projections, sliding
from pymoe.blocks.experts import dense, routed
from pymoe.blocks.network import Layer, Network
from pymoe.blocks.rotary import rotary
from pymoe.errors import ModelError
from pymoe.graph.functions import EVERYTHING, apply, attend, remember, rms
from pymoe.graph.values import Value


def gemma4(net: Network) -> Value:
    h = net.embed() * net.width**0.5
    extra = _per_layer_inputs(net, h)
    caches: dict[bool, Value] = {}
    for layer in net.layers():
        h = h + layer.norm("post_attention_norm", _attention(layer, layer.norm("attn_norm", h), caches))
        y = dense(layer, layer.norm("ffn_norm", h), "geglu")
        if "ffn_gate_inp" in layer:
            y = layer.norm("post_ffw_norm_1", y) + layer.norm("post_ffw_norm_2", _mixture(layer, h))
        h = h + layer.norm("post_ffw_norm", y)
        if extra:
            gated = apply("gelu", layer.linear("inp_gate", h, extra.width)) * extra.head(layer.index)
            h = h + layer.norm("post_norm", layer.linear("proj", gated, net.width))
        if "layer_output_scale" in layer:
            h = h * layer.vector("layer_output_scale", 1)
        h.named("out")
    return net.logits(h, cap=net.config.real("final_logit_softcapping", 0))


def _mixture(layer: Layer, h: Value) -> Value:
    u = rms(h, layer.network.epsilon, layer.vector("ffn_gate_inp.scale", h.size) * h.size**-0.5)
    return routed(layer, layer.norm("pre_ffw_norm_2", h), activation="geglu", router_input=u)


def _attention(layer: Layer, x: Value, caches: dict[bool, Value]) -> Value:
    """The last layers store nothing: they read the latest cache of their own kind, sliding or full."""
    config, local = layer.config, layer.is_local()
    width = config.integer("attention.key_length_swa", least=1) if local else layer.head_width
    rope = rotary(layer, adjacent=False, local=local, divided=not local)
    stores = layer.index < config.layer_count - config.integer("attention.shared_kv_layers", 0)
    wanted = 1 if not stores else 3 if "attn_v" in layer or "attn_qkv" in layer else 2
    q, *stored = projections(layer, x, layer.heads * width, *[layer.kv_heads * width] * 2, wanted=wanted)
    if stored:
        k, v = stored[0].heads(layer.kv_heads), stored[-1].heads(layer.kv_heads)  # with no values, the keys serve
        window = sliding(layer) if local else EVERYTHING
        caches[local] = remember(rope(layer.norm("attn_k_norm", k)), rms(v, layer.network.epsilon), window)
    if local not in caches:
        raise ModelError(f"{config.full_key('attention.shared_kv_layers')} leaves layer {layer.index} no cache to read")
    q = rope(layer.norm("attn_q_norm", q.heads(layer.heads)))
    return merge(layer, attend(q, caches[local], scale=1).named("attn_heads"))


def _per_layer_inputs(net: Network, h: Value) -> Value | None:
    """A small further embedding for each layer, as one head each."""
    width, layers = net.config.integer("embedding_length_per_layer_input", 0), net.config.layer_count
    if not width:
        return None
    looked_up = net.embed(net.matrix("per_layer_token_embd", net.embeddings.rows, layers * width)) * width**0.5
    projected = net.linear("per_layer_model_proj", h, layers * width).heads(layers) * net.width**-0.5
    return (net.norm("per_layer_proj_norm", projected) + looked_up) * 0.5**0.5
