"""What a family of models states: its forward pass, and how its checkpoints become GGUF files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Layer, Network


@dataclass(frozen=True)
class Variant:
    """How some published GGUF files differ from those that the forward pass expects. The files are never changed."""

    #: Their `general.architecture`, where that is not the family's.
    architecture: str = ""
    #: Tells them from other files of that architecture.
    applies: Callable[[Config, Mapping[str, Tensor]], bool] = lambda config, tensors: True
    #: From their name of a layer's tensor to ours. A suffix `.weight` or `.bias` may be left out, and is carried over.
    tensors: Mapping[str, str] = field(default_factory=dict)
    #: From their key to ours, or to None for one that is not to be read.
    keys: Mapping[str, str | None] = field(default_factory=dict)
    #: The keys that they may leave out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: The tokenizer's splitting rule, whichever they name.
    splitting_rule: str = ""
    #: Where they keep a draft head in a form of their own: the keys and tensors that make it a block after the layers.
    draft_head: Callable[[Config, Mapping[str, Tensor]], tuple[Keys, dict[str, Tensor]]] | None = None
    #: Why they cannot be run.
    refusal: str = ""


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
    #: Whether the head takes the last layer's output, with all its residual streams, and not the final norm's.
    drafts_before_norm: bool = False
    #: A draft head that reads the model's own KV cache, in a file of the architecture `<the model's>-assistant`.
    assistant: Callable[[Network, Value], tuple[Value, Matrix]] | None = None
    variants: tuple[Variant, ...] = ()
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
    #: Whether it reads a whole text both ways, and gives its final states in place of logits.
    is_encoder: bool = False
    #: Whether the rows of its checkpoints' `gate_up_proj` alternate, instead of all the gate's coming first.
    alternates_gates: bool = False
    #: Where families share a class: whether a checkpoint is this one's. The last that fits takes it.
    fits: Callable[[Settings], bool] = lambda settings: True
    #: Whether transformers holds its experts as [experts, inputs, outputs].
    experts_by_input: bool = False
