"""A layer's routed experts as a PyTorch module."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias, get_args

import numpy as np
import torch

from pymoe.engine.threads import workers
from pymoe.errors import InputError, PymoeError
from pymoe.files.formats import Format
from pymoe.graph.functions import FeedForward
from pymoe.graph.matrix import Matrix
from pymoe.graph.options import Activation
from pymoe.kernels.quantize import quantize
from pymoe.offload.compute import LayerExperts
from pymoe.offload.storage import checked_type, stacked

Stack: TypeAlias = torch.Tensor | Sequence[torch.Tensor]


class Experts(torch.nn.Module):
    """The weighted sum of `down(activation(gate(x), up(x)))` over each token's experts, computed on the CPU.

    `gate`, `up` and `down` hold an [out, in] matrix for each expert, as `torch.nn.Linear` does; biases are
    [experts, out]. They are copied into `type` one at a time. The copies are no parameters, so `.to()` leaves them.
    """

    def __init__(
        self,
        gate: Stack | None,
        up: Stack,
        down: Stack,
        type: str = "Q4_K",
        activation: Activation = "swiglu",
        *,
        limit: float = 0,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        type = checked_type(type)
        workers(threads)  # refuses a bad count before the slow part
        if activation not in get_args(Activation):
            raise InputError(f"the activation is {activation!r:.40}; expected one of {', '.join(get_args(Activation))}")
        if (gate is None) != (activation == "squared_relu"):
            raise InputError(f"{activation} experts take {'a' if gate is None else 'no'} gate")
        if not limit >= 0:
            raise InputError(f"the limit is {limit}; expected a positive number, or 0 for none")
        if limit and activation in ("geglu", "squared_relu"):
            raise InputError(f"the limit is {limit}, but {activation} experts clamp nothing; expected 0")
        count, hidden, width = _shape("up", up)
        _shape("down", down, (count, width, hidden))
        if gate is not None:
            _shape("gate", gate, (count, hidden, width))
        network = FeedForward(
            _copied("up", up, up_bias, type, threads),
            None if gate is None else _copied("gate", gate, gate_bias, type, threads),
            _copied("down", down, down_bias, type, threads),
            activation,
            limit or torch.inf,
        )
        self._layer = LayerExperts(network, threads)

    @classmethod
    def _around(cls, layer: LayerExperts) -> "Experts":
        self = cls.__new__(cls)
        torch.nn.Module.__init__(self)
        self._layer = layer
        return self

    @property
    def nbytes(self) -> int:
        """The memory that the matrices take."""
        return sum(matrix.count * matrix.slice_bytes for matrix in self._matrices())

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """[..., width], and ids and weights [..., k]. An id of -1 is no expert. The result is like the input."""
        return run_experts(self._layer, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        layer, types = self._layer, "/".join(dict.fromkeys(matrix.format.name for matrix in self._matrices()))
        return f"{layer.count} x ({layer.width} -> {layer.network.up.rows}), {layer.network.activation}, {types}"

    def _matrices(self) -> list[Matrix]:
        network = self._layer.network
        return [matrix for matrix in (network.gate, network.up, network.down) if matrix]


@torch.compiler.disable
def run_experts(layer: LayerExperts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if not (x.ndim and ids.ndim and x.shape == (*ids.shape[:-1], layer.width) and weights.shape == ids.shape):
        raise InputError(
            f"the inputs, ids and weights have shapes {', '.join(str(tuple(t.shape)) for t in (x, ids, weights))}; "
            f"expected [..., {layer.width}], [..., k] and [..., k]"
        )
    if ids.is_floating_point() or not x.is_floating_point():
        raise InputError(f"the inputs are {x.dtype} and the ids {ids.dtype}; expected floats and integers")
    if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
        return _Inference.apply(layer, x, ids, weights)
    return _on_the_cpu(layer, x, ids, weights)


def floats(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32).numpy()


def bias_table(name: str, bias: torch.Tensor | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if bias is not None and bias.shape != shape:
        raise InputError(f"{name}_bias has shape {tuple(bias.shape)}; expected {shape}")
    return None if bias is None else floats(bias).copy()


def _on_the_cpu(layer: LayerExperts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    # One tensor, so one transfer from the device. float32 holds every id exactly.
    packed = torch.cat((x, weights, ids.float()), dim=-1).cpu().numpy()
    packed, first_id = packed.reshape(-1, packed.shape[-1]), layer.width + ids.shape[-1]
    spinning = torch.get_num_threads() - 1 if x.is_cpu else 0  # OpenMP's, between torch's operations
    out = layer(packed[:, : layer.width], packed[:, first_id:], packed[:, layer.width : first_id], spinning)
    return torch.from_numpy(out.reshape(x.shape)).to(x.device, x.dtype)


class _Inference(torch.autograd.Function):
    """A forward pass works with gradients on, and a backward pass fails instead of leaving the experts out."""

    @staticmethod
    def forward(context: Any, layer: LayerExperts, *tensors: torch.Tensor) -> torch.Tensor:
        return _on_the_cpu(layer, *tensors)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise PymoeError("pymoe's experts are for inference; no gradient passes through them")


def _shape(name: str, stack: Stack, wanted: tuple[int, ...] | None = None) -> tuple[int, ...]:
    is_stack = stack.ndim == 3 if isinstance(stack, torch.Tensor) else isinstance(stack, Sequence)
    shapes = {tuple(m.shape) if isinstance(m, torch.Tensor) else () for m in stack} if is_stack else set()
    shape = (len(stack), *shapes.pop()) if len(shapes) == 1 else ()
    if len(shape) != 3 or 0 in shape:
        raise InputError(f"{name} is not a tensor [experts, out, in] or a list of matrices of one shape")
    if wanted and shape != wanted:
        raise InputError(f"{name} has shape {shape}; up implies {wanted}")
    return shape


def _copied(name: str, stack: Stack, bias: torch.Tensor | None, type: str, threads: int | None) -> Matrix:
    def encoded(expert: int, format: Format) -> np.ndarray:
        return quantize(floats(stack[expert]), format, threads=1)

    shape = _shape(name, stack)
    return Matrix(name, *stacked(encoded, shape, type, threads), bias=bias_table(name, bias, shape[:2]))
