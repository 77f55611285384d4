"""Instella-MoE: DeepSeek V3 with gated attention and two residual streams, neither of which has a key."""

from pymoe.convert.families import deepseek
from pymoe.convert.family import Family, Keys, Names
from pymoe.convert.settings import Settings
from pymoe.errors import ModelError

TENSORS: Names = {**deepseek.TENSORS, "self_attn.gate_proj": "attn_gate"}


def keys(s: Settings) -> Keys:
    s.expect(gated_attention=True, q_lora_rank=None)
    s.expect(farskip=True, attn_only_farskip=False, mlp_only_farskip=False, farskip_start_idx=0)
    if (last := s.real("farskip_end_idx", default=s.layers)) < s.layers - 1:
        raise ModelError(f"{s.path}: farskip_end_idx is {last:g}; a GGUF file can express FarSkip only in every layer")
    return deepseek.keys(s) | {"attention.q_lora_rank": None}


FAMILIES = [Family("instella-moe", ("InstellaMoEForCausalLM",), keys, TENSORS)]
