"""GLM-4.5: partial rotation, DeepSeek V3's router, and a draft block after the last layer."""

from pymoe.convert.family import DECODER, Family, Keys, Names, decoder_keys, router_keys, with_defaults
from pymoe.convert.settings import Settings

TENSORS: Names = {
    **DECODER,
    "post_attention_layernorm": "post_attention_norm",
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "draft_embedding": "nextn.embed_tokens",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
}


def keys(s: Settings) -> Keys:
    return decoder_keys(s) | router_keys(s)


FAMILIES = [
    Family(
        "glm4moe",
        ("Glm4MoeForCausalLM",),
        keys,
        TENSORS,
        complete=with_defaults(partial_rotary_factor=0.5),
        rename=lambda name, s: name.replace(".embed_tokens.", ".draft_embedding."),
        keeps_draft_blocks=True,
        special_tokens={"bos": "[gMASK]", "eot": "<|user|>", "eom": "<|observation|>", "unk": "<|endoftext|>"},
        splitting_rule="glm4",
    )
]
