"""Beam: gated attention, and sliding layers between full ones that do not rotate."""

from pymoe.convert.family import DECODER, SANDWICH_NORMS, Family, Keys, Names, decoder_keys, router_keys, sliding_layers
from pymoe.convert.settings import Settings

TENSORS: Names = {
    **DECODER,
    **SANDWICH_NORMS,
    "self_attn.gate_proj": "attn_gate",
    "self_attn.gate_bias": "attn_gate.bias",
}


def keys(s: Settings) -> Keys:
    dense = s.per_layer("mlp_layer_types", "dense", "sparse").count("dense")
    s.expect(attention_bias=False, mlp_layer_types=["dense"] * dense + ["sparse"] * (s.layers - dense))
    s.rope.expect(full_attention=None)
    if "sliding_attention" in s.rope:
        s = s.but(rope_parameters=s.rope.section("sliding_attention").values)
    return {
        **decoder_keys(s, scalings=()),
        **router_keys(s),
        "leading_dense_block_count": dense,
        "rope.freq_base_swa": s.rope.real("rope_theta", default=10000),
        "attention.sliding_window": s.count("sliding_window", least=1),
        "attention.sliding_window_pattern": sliding_layers(s),
        # Constants of the architecture, which its config does not hold.
        "attention.temperature_scale": 0.1,
        "attention.temperature_length": 2048,
        "final_logit_softcapping": s.real("final_logit_softcapping", default=None),
    }


FAMILIES = [Family("beam", ("BeamForCausalLM",), keys, TENSORS, special_tokens={"eot": "<|return|>"})]
