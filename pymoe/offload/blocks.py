"""Fitting our experts and a schedule into transformers' MoE blocks, whose routers stay as they are."""

import copy
import re
from typing import Any

import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from pymoe.engine.policy import Policy
from pymoe.graph.values import Mixture
from pymoe.offload.compute import LayerChoice
from pymoe.offload.module import floats

_EXPERTS = re.compile(r"(?:^|\.)layers\.([0-9]+)\.(?:\w+\.)?experts$")


def moe_blocks(model: torch.nn.Module) -> dict[int, Any]:
    """By layer, the module that has `experts` and a router."""
    found = filter(None, (_EXPERTS.search(name) for name, _ in model.named_modules()))
    return {int(match[1]): model.get_submodule(match.string.removesuffix(".experts")) for match in found}


def fit(block: Any, experts: torch.nn.Module, mixture: Mixture, policy: Policy) -> None:
    block.experts = experts
    if isinstance(block, Llama4TextMoe):
        block.__class__ = SparseLlama4Moe
    router = block.gate if hasattr(block, "gate") else block.router
    schedule, layer = policy.schedule, mixture.layer
    if hasattr(router, "top_k"):
        router.top_k = schedule[layer]
    else:  # Gemma's routers read one config
        router.config = copy.copy(router.config)
        router.config.top_k_experts = schedule[layer]
    by_layer = (schedule.floors, schedule.gains, schedule.banned, schedule.forced, schedule.sizes)
    rescales = schedule.rescale and schedule[layer] != mixture.count
    if schedule[layer] and (rescales or any(layer in rule for rule in by_layer)):
        # Beam's block, not its router, applies the scale that our weights include.
        factor = 1 / getattr(block, "routed_scaling_factor", 1)
        router.register_forward_hook(_Rechoice(LayerChoice(mixture, policy), factor, isinstance(block, Llama4TextMoe)))


class SparseLlama4Moe(Llama4TextMoe):
    """transformers' own block runs every expert on every token, most of them on zeros."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.router.top_k)
        return self.shared_expert(x) + self.experts(x, ids.masked_fill(weights == 0, -1), weights), logits


class _Rechoice:
    """A router's forward hook, for the rules that a count cannot express. Llama 4's router has a `dense` result."""

    def __init__(self, choice: LayerChoice, factor: float, dense: bool) -> None:
        self.choice, self.factor, self.dense = choice, factor, dense

    @torch.compiler.disable
    def __call__(self, router: Any, inputs: object, output: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        raw, is_gemma = output[self.dense], hasattr(router, "per_expert_scale")
        # Gemma's router gives out probabilities, and multiplies each weight by its expert's factor.
        logits = raw.clamp(min=torch.finfo(raw.dtype).tiny).log() if is_gemma else raw
        ids, weights = (torch.from_numpy(part).to(raw.device) for part in self.choice(floats(logits)))
        weights = weights * (router.per_expert_scale[ids] if is_gemma else self.factor)
        if self.dense:
            return torch.zeros_like(raw).scatter_add(1, ids.clamp(min=0), weights.to(raw.dtype)), raw
        return raw, weights, ids
