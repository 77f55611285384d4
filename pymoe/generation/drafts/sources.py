"""Which drafters a model has."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from pymoe.engine.engine import Engine
from pymoe.engine.head import OutputHead
from pymoe.engine.layout import CacheLayout
from pymoe.engine.product import Product
from pymoe.engine.runner import Runner
from pymoe.engine.step import ExpertPlacement
from pymoe.errors import InputError, ModelError
from pymoe.files.config import Config
from pymoe.files.metadata import Metadata
from pymoe.files.model_file import ModelFile
from pymoe.generation.drafts.drafter import Drafter
from pymoe.generation.drafts.networks import AssistantDrafter, HeadDrafter, ModelDrafter
from pymoe.generation.drafts.repeats import RepeatDrafter
from pymoe.graph.values import Value
from pymoe.models import ARCHITECTURES, assemble_draft_head, gemma4, has_draft_head
from pymoe.models.blocks.network import Network
from pymoe.schedules.schedule import Schedule

MODES = ("auto", "off", "context", "head")
#: Models of one family differ in a few tokens, mostly reserved ones. Such a token is only a guess that fails.
_LEAST_SHARED_TOKENS = 0.98


class DraftSources:
    """`mode` serves the replies that name none. `path` is a head in a file of its own, or a small model."""

    def __init__(self, engine: Engine, mode: str = "auto", path: Path | None = None, exact_head: bool = False) -> None:
        self._engine, self._exact_head = engine, exact_head
        # Placements that hold experts elsewhere run whole steps, and a head's own experts would escape their budget.
        self._gives_states = not engine.placement.pauses
        self._head = OutputHead.of(engine.runner, exact_head)
        self._lack = "the model has no draft head"
        self._network = self._own_head() if path is None else self._other_file(path)
        self.mode = self._checked(mode)
        #: Where steps are to end at the final states, what makes logits of those.
        self.head = self._head if self._gives_states and (self._network or self._head.has_two_passes) else None

    def drafters(self, mode: str | None) -> list[Drafter]:
        mode = self.mode if mode is None else self._checked(mode)
        repeats: list[Drafter] = [RepeatDrafter()] if mode in ("auto", "context") else []
        return repeats + ([self._network()] if self._network and mode in ("auto", "head") else [])

    def _checked(self, mode: str) -> str:
        if mode not in MODES:
            raise InputError(f"draft is {mode!r:.40}; expected one of {', '.join(MODES)}")
        if mode == "head" and not self._network:
            raise InputError(f"draft is 'head', but {self._lack}; give a draft model, or use 'auto'")
        return mode

    def _own_head(self) -> Callable[[], Drafter] | None:
        engine = self._engine
        if not self._gives_states:
            self._lack = "heads need all experts in this process"
        elif has_draft_head(engine.config, engine.file.tensors):
            try:
                return self._draft_head(engine.file)
            except ModelError as error:  # the model itself may be sound
                self._lack = f"its draft head cannot run: {error}"
        return None

    def _other_file(self, path: Path) -> Callable[[], Drafter]:
        file, engine = ModelFile(path), self._engine
        config = Config(file.metadata)
        is_assistant = config.architecture == gemma4.ASSISTANT
        if not is_assistant and any(name.startswith("blk.0.") for name in file.tensors):
            return self._small_model(path)
        if config.architecture.removesuffix("-assistant") != engine.config.architecture:
            raise ModelError(f"{path} drafts for {config.architecture} models; this is {engine.config.architecture}")
        if not self._gives_states:
            raise InputError(f"{path} is a draft head, which needs all experts in this process")
        if not is_assistant:
            return self._draft_head(file)
        output, matrix = gemma4.assistant(Network(config, file.tensors), engine.runner.logits)
        network = Product(output, engine.runner, capacity=1, layout=engine.runner.storage.layout)
        head = OutputHead(matrix, 0, engine.runner, self._exact_head)
        return partial(AssistantDrafter, network, head, engine.vocab_size)

    def _draft_head(self, file: ModelFile) -> Callable[[], Drafter]:
        engine = self._engine
        metadata = Metadata(engine.file.metadata.typed | file.metadata.typed)
        logits = assemble_draft_head(metadata, {**engine.file.tensors, **file.tensors})
        if logits.graph.names["output_norm"].size != engine.runner.state.size:
            raise ModelError(f"{file.path} is the draft head of a model of another width")
        layout = CacheLayout(logits.graph, *engine.runner.storage.layout.types)
        runner = Runner(logits, layout, engine.runner.workers, ExpertPlacement())
        mixtures = logits.graph.mixtures
        counts = [mixtures[n].count if n in mixtures else 0 for n in range(Config(metadata).block_count)]
        is_shared = logits.op.matrices[0].name == self._head.matrix.name
        head = self._head if is_shared else OutputHead.of(runner, self._exact_head)
        is_raw = ARCHITECTURES[engine.config.architecture].drafts_before_norm
        factors = [_undoing(each.state) if is_raw else np.ones(1, np.float32) for each in (engine.runner, runner)]
        return partial(HeadDrafter, runner, Schedule(counts), head, engine.vocab_size, factors)

    def _small_model(self, path: Path) -> Callable[[], Drafter]:
        engine, small = self._engine, Engine(path, self._engine.runner.workers.count)
        ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", ()) for each in (engine, small))
        shared = sum(a == b for a, b in zip(ours, theirs, strict=False))
        if shared < _LEAST_SHARED_TOKENS * max(len(ours), len(theirs)):
            raise ModelError(f"{path} cannot draft for this model: it has only {shared} of its {len(ours)} tokens")
        head = OutputHead.of(small.runner, self._exact_head)
        return partial(ModelDrafter, small.runner, small.default_schedule, head, engine.vocab_size)


def _undoing(normalized: Value) -> np.ndarray:
    """What takes a norm's weights off again. The length is lost, but a head begins with a norm of its own."""
    _, weights = normalized.op.inputs
    assert weights
    array = weights.op.options["array"]
    return np.divide(1, array, out=np.zeros_like(array), where=array != 0)
