"""Fitting our experts and a schedule into transformers' MoE blocks, whose routers stay as they are."""

import copy
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from pymoe.engine.policy import Policy
from pymoe.errors import ScheduleError
from pymoe.graph.values import Mixture
from pymoe.offload.compute import LayerChoice
from pymoe.offload.module import floats

#: What the running decoder layer was told of its tokens' positions. Routers are not told.
_positions: ContextVar[torch.Tensor | None] = ContextVar("positions", default=None)


def fit(layer: Any, block: Any, experts: torch.nn.Module, mixture: Mixture, policy: Policy) -> None:
    """Give a decoder layer's MoE block our experts, and make its router follow the policy."""
    block.experts = experts
    if dense := isinstance(block, Llama4TextMoe):
        block.__class__ = SparseLlama4Moe
    router = block.gate if hasattr(block, "gate") else block.router
    schedule, count = policy.schedule, policy.schedule[mixture.layer]
    if mixture.fixed is not None:  # a table names each token's experts, so only a gain can apply
        router.register_forward_hook(partial(_amplified, schedule.gains.get(mixture.layer, 1)))
    elif schedule.options and (count or schedule.spared):
        choice = LayerChoice(mixture, policy)
        count = choice.max_k
        # In some families the block, not its router, applies the scale that our weights include.
        router.register_forward_hook(_Rechoice(choice, 1 / getattr(block, "routed_scaling_factor", 1), dense))
        layer.register_forward_pre_hook(_note_positions, with_kwargs=True)
    if hasattr(router, "top_k"):
        router.top_k = count
    else:  # Gemma's routers read one config
        router.config = copy.copy(router.config)
        router.config.top_k_experts = count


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
        chosen = self.choice(floats(logits), self._positions(len(raw)))
        ids, weights = (torch.from_numpy(part).to(raw.device) for part in chosen)
        weights = weights * (router.per_expert_scale[ids] if is_gemma else self.factor)
        if self.dense:
            return torch.zeros_like(raw).scatter_add(1, ids.clamp(min=0), weights.to(raw.dtype)), raw
        return raw, weights, ids

    def _positions(self, tokens: int) -> list[int]:
        if not self.choice.spared:
            return [0] * tokens
        if (positions := _positions.get()) is None:
            raise ScheduleError(
                "the schedule spares a sequence's first tokens, but this model's layers get no positions"
            )
        # One row may stand for the whole batch.
        flat = positions.flatten().tolist()
        return flat * (tokens // len(flat))


def _amplified(gain: float, router: object, inputs: object, output: tuple[torch.Tensor, ...]) -> object:
    logits, weights, ids = output
    return logits, weights * gain, ids


def _note_positions(layer: object, positional: object, named: dict[str, Any]) -> None:
    _positions.set(named.get("position_ids"))
