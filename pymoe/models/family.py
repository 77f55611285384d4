"""What a family of models states: its forward pass, and how its checkpoints become GGUF files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Layer, Network


@dataclass(frozen=True)
class Family:
    architecture: str
    #: Records the graph from token to logits.
    forward: Callable[[Network], Value]
    #: The names that config.json gives under `architectures`.
    classes: tuple[str, ...]
    #: The metadata, without the architecture's prefix. Keys that are None are left out.
    keys: Callable[[Settings], Keys]
    tensors: Names
    #: Fills in the settings that a config may omit.
    complete: Callable[[Settings], Settings] = lambda settings: settings
    #: Applied to a checkpoint's names before `tensors`. An empty name drops the tensor.
    rename: Callable[[str, Settings], str] = lambda name, settings: name
    #: A draft head's block and last norm, for families whose files may end in one.
    draft_block: Callable[[Layer, Value], Value] | None = None
    #: Whether the head takes the model's state from before the final norm.
    drafts_before_norm: bool = False
    #: Changes a checkpoint's tensors where `tensors` cannot, and returns the settings with what it found in them.
    regroup: Callable[[dict[str, Weight], Settings], Settings] = lambda weights, settings: settings
    #: Divisors of the rotation's frequencies, where the settings call for them.
    rope_divisors: Callable[[Settings], np.ndarray | None] = lambda settings: None
    #: Tokens by role (such as `eot`) that the tokenizer's own files do not name.
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    #: Which name to give the splitting rule, where several describe it.
    splitting_rule: str = ""
    #: Marker tokens that must stay in the text of a reply, although the tokenizer's files call them special.
    visible_tokens: tuple[str, ...] = ()
    #: Why transformers must not run the family's checkpoints, although it loads them. It follows "transformers".
    transformers_lacks: str = ""
    #: A number of experts from which readers infer more about the model, so that none may be pruned from or to it.
    telling_expert_count: int = 0
