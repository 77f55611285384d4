"""`experts_implementation="pymoe"`: our kernels on the weights that transformers has loaded."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import functional

from pymoe.errors import ModelError
from pymoe.files.formats import format_named
from pymoe.graph.functions import FeedForward
from pymoe.graph.matrix import Matrix
from pymoe.graph.options import Activation
from pymoe.offload.compute import LayerExperts
from pymoe.offload.module import bias_table, run_experts

_FORMATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_layers: WeakKeyDictionary[torch.nn.Module, tuple[object, LayerExperts]] = WeakKeyDictionary()


@torch.compiler.disable
def experts_forward(
    module: torch.nn.Module, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    # A cast or a move changes a parameter's address, and a write its version.
    state = [(p.data_ptr(), p.dtype, p.is_inference() or p._version) for p in module.parameters()]
    if module not in _layers or _layers[module][0] != state:
        _layers[module] = state, LayerExperts(_network(module), threads=None)
    return run_experts(_layers[module][1], hidden_states, top_k_index, top_k_weights)


def _network(module: Any) -> FeedForward:
    if getattr(module, "has_post_expert_norm", False):
        raise ModelError(f"{type(module).__name__} normalises each expert's output, which pymoe's kernels do not")
    activation, limit = _activation(module)
    (down,) = _matrices(module, "down_proj", slice(None))
    if not module.has_gate:
        return FeedForward(_matrices(module, "up_proj", slice(None))[0], None, down, activation, limit)
    gate, up = _matrices(module, "gate_up_proj", *_gate_and_up(module, down.columns))
    return FeedForward(up, gate, down, activation, limit)


def _gate_and_up(module: Any, width: int) -> tuple[slice, slice]:
    return (slice(width), slice(width, None)) if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))


def _matrices(module: Any, name: str, *parts: slice) -> list[Matrix]:
    """Parts of a parameter's rows, in its own memory, unless it is on another device or is stored [in, out]."""
    weight = getattr(module, name).detach()
    if weight.dtype not in _FORMATS or weight.is_meta:
        raise ModelError(f"{name} is {weight.dtype} on {weight.device}; expected loaded float32, float16 or bfloat16")
    weight = (weight.mT if module.is_transposed else weight).cpu().contiguous()
    bias = bias_table(name, getattr(module, f"{name}_bias") if module.has_bias else None, weight.shape[:2])
    format, data = format_named(_FORMATS[weight.dtype]), weight.view(torch.uint8).numpy()
    return [Matrix(name, format, data[:, rows], None, None if bias is None else bias[:, rows].copy()) for rows in parts]


def _activation(module: Any) -> tuple[Activation, float]:
    """Modules do not name their activation, so it is recognised by its values."""
    limit = float(getattr(module, "limit", None) or 0)
    cap, steps = limit or torch.inf, torch.cat([torch.linspace(-4, 4, 17), torch.tensor([-300.0, 300.0])])
    gate, up = torch.cartesian_prod(steps, steps).T
    capped, bounded = gate.clamp(max=cap), up.clamp(-cap, cap)
    known: dict[Activation, torch.Tensor] = {"squared_relu": up.relu() ** 2}
    if module.has_gate:
        both, (gate_rows, up_rows) = torch.empty(1, 2 * len(up)), _gate_and_up(module, len(up))
        both[0, gate_rows], both[0, up_rows] = gate, up
        found = module._apply_gate(both)[0]
        known = {
            "swiglu": functional.silu(gate).clamp(max=cap) * bounded,
            "geglu": functional.gelu(gate, approximate="tanh") * up,
            "shifted_glu": capped * torch.sigmoid(1.702 * capped) * (bounded + 1),
        }
    else:
        found = module.act_fn(up.clone())
    for name, values in known.items():
        if torch.allclose(found, values, rtol=1e-4, atol=1e-4):
            return name, cap
    raise ModelError(f"the activation of {type(module).__name__} is none that pymoe has: {', '.join(known)}")
