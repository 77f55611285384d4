"""Which drafters a model has."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from pymoe.engine.engine import Engine
from pymoe.engine.head import OutputHead
from pymoe.engine.layout import CacheLayout
from pymoe.engine.product import Product
from pymoe.engine.runner import Runner
from pymoe.engine.store import Weights
from pymoe.errors import InputError, ModelError
from pymoe.files.metadata import Metadata
from pymoe.files.model_file import ModelFile
from pymoe.generation.drafts.ahead import can_run_ahead
from pymoe.generation.drafts.drafter import Drafter
from pymoe.generation.drafts.networks import AssistantDrafter, HeadDrafter, ModelDrafter, Network
from pymoe.generation.drafts.repeats import RepeatDrafter
from pymoe.models import (
    ARCHITECTURES,
    assemble_assistant,
    assemble_draft_heads,
    config_of,
    has_draft_head,
    is_assistant,
)
from pymoe.schedules.schedule import Schedule

MODES = ("auto", "off", "context", "head")
#: Models of one family differ in a few tokens, mostly reserved ones. Such a token is only a guess that fails.
_LEAST_SHARED_TOKENS = 0.98


class DraftSources:
    """`mode` serves the replies that name none. `path` is a head in a file of its own, or a small model.

    The model's own head is used only if `has_room` for its weights.
    """

    def __init__(
        self,
        engine: Engine,
        mode: str = "auto",
        path: Path | None = None,
        has_room: Callable[[list[Weights]], bool] = lambda weights: True,
    ) -> None:
        self._engine, self._lack = engine, "the model has no draft head"
        #: What the drafting network reads, to be placed with the model's weights; and the heads that it guesses from.
        self.weights: list[Weights] = []
        self._heads: list[OutputHead] = []
        self._network = self._own_head(has_room) if path is None else self._other_file(path)
        self.mode = self._checked(mode)

    def prepare_guesses(self) -> Iterator[None] | None:
        """Work for the background that makes guesses cheaper, if replies make them unasked."""
        heads = dict.fromkeys(self._heads if self.mode in ("auto", "head") else ())
        if self.mode == "auto" and not self._network and can_run_ahead(self._engine.runner):
            heads[self._engine.runner.head] = None
        return (step for head in heads for step in head.prepare_guesses()) if heads else None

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

    def _own_head(self, has_room: Callable[[list[Weights]], bool]) -> Callable[[], Drafter] | None:
        if has_draft_head(self._engine.config, self._engine.file.tensors):
            try:
                network = self._draft_heads(self._engine.file)
                if has_room(self.weights):
                    return network
                self._lack = "the memory budget has no room for its draft head"
            except ModelError as error:  # the model itself may be sound
                self._lack = f"its draft head cannot run: {error}"
        self.weights, self._heads = [], []
        return None

    def _other_file(self, path: Path) -> Callable[[], Drafter]:
        file, engine = ModelFile(path), self._engine
        config = config_of(file.metadata, file.tensors)
        if not is_assistant(config) and any(name.startswith("blk.0.") for name in file.tensors):
            return self._small_model(path)
        family = ARCHITECTURES.get(config.architecture.removesuffix("-assistant"))
        if family is not ARCHITECTURES[engine.config.architecture]:
            raise ModelError(f"{path} drafts for {config.architecture} models; this is {engine.config.architecture}")
        if not is_assistant(config):
            return self._draft_heads(file)
        output, matrix = assemble_assistant(config, file.tensors, engine.runner.logits)
        network = Product(output, engine.store, capacity=1, layout=engine.runner.storage.layout)
        self._heads = [head := OutputHead(matrix, 0, engine.store)]
        self.weights = [Weights(file, [*output.graph.ops, head.product.output.op])]
        return partial(AssistantDrafter, network, head, engine.vocab_size)

    def _draft_heads(self, file: ModelFile) -> Callable[[], Drafter]:
        engine, networks = self._engine, []
        metadata = Metadata(engine.file.metadata.typed | file.metadata.typed)
        tensors = {**engine.file.tensors, **file.tensors}
        for logits in assemble_draft_heads(metadata, tensors):
            graph, own = logits.graph, engine.runner
            runner = Runner(logits, CacheLayout(graph, *own.storage.layout.types), engine.store)
            if graph.names["input"].size != own.drafting_width:
                raise ModelError(f"{file.path} is the draft head of a model of another width")
            blocks = range(max(graph.mixtures, default=0) + 1)
            schedule = Schedule([graph.mixtures[n].count if n in graph.mixtures else 0 for n in blocks])
            is_shared = logits.op.matrices[0].name == own.head.matrix.name
            networks.append(Network(runner, schedule, own.head if is_shared else runner.head))
            self.weights.append(Weights(file, [op for op in graph.ops if not (is_shared and op is logits.op)]))
        self._heads = [network.head for network in networks]
        return partial(HeadDrafter, networks, engine.vocab_size)

    def _small_model(self, path: Path) -> Callable[[], Drafter]:
        engine, small = self._engine, Engine(path, store=self._engine.store)
        ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", ()) for each in (engine, small))
        shared = sum(a == b for a, b in zip(ours, theirs, strict=False))
        if shared < _LEAST_SHARED_TOKENS * max(len(ours), len(theirs)):
            raise ModelError(f"{path} cannot draft for this model: it has only {shared} of its {len(ours)} tokens")
        self.weights, self._heads = [Weights(small.file, small.graph.ops)], [small.runner.head]
        network = Network(small.runner, small.default_schedule, small.runner.head)
        return partial(ModelDrafter, [network], engine.vocab_size)
