"""llama.cpp's control vectors: GGUF files whose tensor `direction.N` is added to the residual stream after block N."""

import math
import os
import re
from numbers import Real

import numpy as np

from pymoe.errors import InputError, ModelError
from pymoe.files.model_file import ModelFile

_DIRECTION = re.compile(r"direction\.([1-9][0-9]{0,8})")


def read_control_vector(path: str | os.PathLike[str], scale: float = 1.0) -> dict[str, np.ndarray]:
    """The file's directions times `scale`, by the names of their taps, to pass as `add`."""
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise InputError(f"the scale of {path} is {scale!r:.40}; expected a number")
    try:
        tensors = ModelFile(path).tensors
    except ModelError as error:
        raise InputError(f"cannot read the control vector: {error}") from None
    if not tensors:
        raise InputError(f"{path} is not a control vector: it has no tensors")
    directions = {}
    for name, tensor in tensors.items():
        if not (match := _DIRECTION.fullmatch(name)):
            raise InputError(
                f"{path} is not a control vector: it has the tensor {name!r:.60}; expected direction.1 and up"
            )
        if tensor.format.name != "F32" or math.prod(tensor.shape) != tensor.shape[-1]:
            raise InputError(f"{name} of {path} is {tensor.format.name} {list(tensor.shape)}; expected a vector in F32")
        directions[f"blk.{match[1]}.out"] = tensor.data.reshape(-1).view(np.float32) * np.float32(scale)
    return directions
