"""Where checkpoints keep their draft heads (multi-token prediction). GGUF has each as a block after the layers."""

import re

import numpy as np

from pymoe.checkpoints.names import Names
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import F32, Weight
from pymoe.errors import ModelError

#: A head that is stored as one more layer.
DRAFT_HEAD: Names = {
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "draft_embedding": "nextn.embed_tokens",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
}
#: The parts of a head that are stored under `mtp.`, beside its layer.
MTP_HEAD: Names = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
}


def own_embedding(name: str, _: Settings) -> str:
    """Tell a head's copy of the token embedding from the model's."""
    return name.replace(".embed_tokens.", ".draft_embedding.")


def after_layers(name: str, s: Settings) -> str:
    """Move what is under `mtp.` to the blocks after the model's layers."""
    if match := re.fullmatch(r"mtp\.(?:layers\.)?([0-9]{1,9})\.(.*)", name):
        return f"layers.{s.layers + int(match[1])}.{match[2]}"
    return f"layers.{s.layers}.{name}" if name.startswith("mtp.") else name


def join_projections(weights: dict[str, Weight], s: Settings, of_token: str, of_state: str) -> None:
    """Replace a head's two input projections, whose products are added, by the one `eh_proj` of both inputs joined."""
    prefix = f"layers.{s.layers}."
    left, right = (weights.pop(f"{prefix}{name}.weight", None) for name in (of_token, of_state))
    if not left and not right:
        return
    if not left or not right or len(left.shape) != 2 or left.shape != right.shape:
        raise ModelError(f"{s.path.parent}: the draft head needs {of_token} and {of_state}, as matrices of one shape")
    weights[f"{prefix}eh_proj.weight"] = Weight(
        F32, (left.height, 2 * left.width), lambda _, rows: np.hstack([left.values(0, rows), right.values(0, rows)])
    )
