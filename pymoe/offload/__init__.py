"""Routed experts on pymoe's CPU kernels, inside PyTorch and transformers models.

Importing this registers `experts_implementation="pymoe"` with transformers.
"""

from importlib.util import find_spec

from pymoe.errors import PymoeError

if not (find_spec("torch") and find_spec("transformers")):
    raise PymoeError("pymoe.offload needs torch and transformers: pip install 'pymoe-runtime[torch]'")

from transformers.integrations.moe import ExpertsInterface

from pymoe.offload.hook import experts_forward
from pymoe.offload.loading import from_pretrained
from pymoe.offload.module import Experts

__all__ = ["Experts", "from_pretrained"]

ExpertsInterface.register("pymoe", experts_forward)
