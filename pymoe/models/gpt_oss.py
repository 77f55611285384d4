"""gpt-oss: attention sinks, every other layer sliding, and biases throughout."""

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, sliding_layers
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.graph.attention import EVERYTHING
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention, sliding
from pymoe.models.blocks.experts import routed
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family, Variant


def gpt_oss(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        local = layer.is_local(period=2)
        rope = rotary(layer, adjacent=False, local=local, truncate=False)
        h = h + attention(layer, layer.norm("attn_norm", h), rope, sliding(layer) if local else EVERYTHING)
        h = (h + routed(layer, layer.norm("post_attention_norm", h), activation="shifted_glu", limit=7)).named("out")
    return net.logits(h)


EVEN, ODD = slice(0, None, 2), slice(1, None, 2)


def outputs_first(experts: Weight) -> Weight:
    """Float experts are stored [in, out], and MXFP4 ones [out, in]."""
    return experts if experts.format.name == "MXFP4" else experts.transposed()


TENSORS: Names = {
    **DECODER,
    "self_attn.sinks": "attn_sinks.weight",
    "post_attention_layernorm": "post_attention_norm",
    "mlp.experts.gate_up_proj": {
        "ffn_gate_exps.weight": lambda weight, s: outputs_first(weight).rows(EVEN),
        "ffn_up_exps.weight": lambda weight, s: outputs_first(weight).rows(ODD),
    },
    "mlp.experts.gate_up_proj_bias": {
        "ffn_gate_exps.bias": lambda weight, s: weight.columns(EVEN),
        "ffn_up_exps.bias": lambda weight, s: weight.columns(ODD),
    },
    "mlp.experts.down_proj": {"ffn_down_exps.weight": lambda weight, s: outputs_first(weight)},
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}


def keys(s: Settings) -> Keys:
    s.expect(swiglu_limit=7)
    alternating = [layer % 2 == 0 for layer in range(s.layers)]
    sliding = sliding_layers(s) if "layer_types" in s else alternating
    return decoder_keys(s) | {
        "expert_feed_forward_length": s.count("intermediate_size"),
        "attention.sliding_window": s.count("sliding_window", least=1),
        "attention.sliding_window_pattern": None if sliding == alternating else sliding,
        # Left out, this would mean true in the config but false in the file.
        "rope.scaling.yarn_truncate": s.rope.flag("truncate", True),
    }


OLLAMA = Variant(
    "gptoss",
    tensors={"attn_out": "attn_output", "ffn_norm": "post_attention_norm"},
    defaults={"rope.scaling.type": "yarn"},
    splitting_rule="gpt-4o",
)
EARLY_OLLAMA = Variant(
    "gptoss",
    lambda config, tensors: "blk.0.ffn_gate_up_exps.weight" in tensors,
    refusal="this gptoss file has the rows of gate and up interleaved in ffn_gate_up_exps; get a newer file",
)
FAMILIES = [
    Family(
        "gpt-oss",
        gpt_oss,
        ("GptOssForCausalLM",),
        keys,
        TENSORS,
        variants=(OLLAMA, EARLY_OLLAMA),
        alternates_gates=True,
        experts_by_input=True,
    )
]
