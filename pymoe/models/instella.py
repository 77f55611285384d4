"""Instella-MoE: DeepSeek-V3 with gated attention and FarSkip's two residual streams."""

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.graph.functions import apply
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.latent import LATENT_DECODER, latent_attention, latent_keys
from pymoe.models.blocks.network import Network
from pymoe.models.family import Family


def instella(net: Network) -> Value:
    router, dense_layers = Router.from_keys(net.config), net.config.integer("leading_dense_block_count")
    full = early = net.embed()  # `early` lacks only the previous layer's routed experts
    for layer in net.layers():
        x = layer.norm("attn_norm", early)
        heads = latent_attention(layer, x)
        attended = full + merge(layer, heads * apply("sigmoid", layer.linear("attn_gate", x, heads.size)))
        n = layer.norm("ffn_norm", full)  # the experts never see their own layer's attention
        if layer.index < dense_layers:
            full = early = attended + dense(layer, n)
        else:
            early = attended + shared(layer, n)
            full = early + routed(layer, n, router)
        full.named("out")
    return net.logits(full)


TENSORS: Names = {**LATENT_DECODER, "self_attn.gate_proj": "attn_gate"}


def keys(s: Settings) -> Keys:
    s.expect(gated_attention=True, q_lora_rank=None)
    s.expect(farskip=True, attn_only_farskip=False, mlp_only_farskip=False, farskip_start_idx=0)
    if (last := s.real("farskip_end_idx", default=s.layers)) < s.layers - 1:
        raise ModelError(f"{s.path}: farskip_end_idx is {last:g}; a GGUF file can express FarSkip only in every layer")
    return latent_keys(s) | {"attention.q_lora_rank": None}


_LACK = "would run it as DeepSeek-V3, without its gate"
FAMILIES = [Family("instella-moe", instella, ("InstellaMoEForCausalLM",), keys, TENSORS, transformers_lacks=_LACK)]
