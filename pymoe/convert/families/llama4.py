"""Llama 4: experts stored transposed, and layers without rotation."""

from pymoe.convert.families.llama import llama3_divisors
from pymoe.convert.family import DECODER, Family, Keys, Names, decoder_keys, first_half, second_half, with_defaults
from pymoe.convert.settings import Settings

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
    s.expect(use_qk_norm=s.experts != 128, attention_chunk_size=8192, floor_scale=8192, attn_scale=0.1)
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
        ("Llama4ForConditionalGeneration", "Llama4ForCausalLM"),
        keys,
        TENSORS,
        complete=with_defaults(rope_theta=5e5),
        rename=lambda name, s: name.replace(".feed_forward.", ".mlp."),
        rope_divisors=llama3_divisors,
        splitting_rule="llama4",
    )
]
