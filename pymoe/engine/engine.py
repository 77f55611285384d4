"""An open model, as the rest of pymoe uses it: its file, graph, runner, schedules and text."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pymoe.adapters.choice import AdapterPaths, Adapters
from pymoe.engine.layout import CacheLayout
from pymoe.engine.runner import Runner, vocabulary_size
from pymoe.engine.store import Store
from pymoe.engine.threads import workers
from pymoe.errors import InputError, ModelError, ScheduleError
from pymoe.files.metadata import Metadata
from pymoe.files.model_file import ModelFile
from pymoe.files.overrides import checked_overrides, refuse_unread
from pymoe.models import assemble, config_of
from pymoe.schedules.file import COUNTS_KEY, SCHEDULE_KEY, TRAINED_KEY, parse_document
from pymoe.schedules.rules import ScheduleRules
from pymoe.schedules.schedule import Schedule
from pymoe.text.tokenizer import Tokenizer

MAX_CONTEXT = 1 << 30


class Engine:
    """An open model: its file, graph, runner and tokenizer. Its weights are mapped until a `Placement` moves them.

    A small model that drafts for another shares that one's `store`.
    """

    def __init__(
        self,
        path: Path,
        threads: int | None = None,
        override_kv: Mapping[str, Any] | None = None,
        cache_types: tuple[str, str] = ("i16", "i16"),
        store: Store | None = None,
        adapters: AdapterPaths = None,
    ) -> None:
        self.file = ModelFile(path)
        stored = self.file.metadata
        self.overrides = checked_overrides({} if override_kv is None else override_kv, stored)
        self.metadata = Metadata(stored.typed | self.overrides)
        self.config = config_of(self.metadata, self.file.tensors)

        # The graph gets the count that was trained. Any other count, overridden or stored, is a schedule.
        count_key = self.config.full_key("expert_used_count")
        trained_key = TRAINED_KEY if TRAINED_KEY in stored else count_key
        trained = {count_key: stored[trained_key]} if trained_key in stored else {}
        built_from = Metadata(self.metadata.typed | trained)
        self.adapters = Adapters(adapters, self.config, self.file.tensors)
        logits = assemble(built_from, self.file.tensors, self.adapters.factors)
        self.graph, self.vocab_size = logits.graph, vocabulary_size(logits)
        self.adapters.refuse_unapplied(self.graph)
        #: The longest context that may be asked for, and the usual one.
        self.most_context = self.graph.whole_sequence or MAX_CONTEXT
        length = self.config.integer("context_length", least=1)
        self.context_length = min(
            length, self.config.integer("pooling.text_length", length, least=1), self.most_context
        )
        self._check_vocabulary()

        #: The file's own routing, and that with overrides: what a schedule's ranges are laid over.
        self.file_schedule = self._stored_schedule(count_key)
        self.default_schedule = self.file_schedule
        if count_key in self.overrides and self.graph.mixtures:
            self.default_schedule = self._rules(self.file_schedule).make(self.metadata[count_key])
        self.rules = self._rules(self.default_schedule)
        refuse_unread(self.overrides, stored.typed, built_from.asked | self.metadata.asked)

        self.store = store or Store(workers(threads))
        self.runner = Runner(logits, CacheLayout(self.graph, *cache_types), self.store, self.adapters.numbers)
        if not store:
            # Whoever still runs steps holds the runner, so nothing is taken from under them.
            weakref.finalize(self.runner, self.store.close)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.config.metadata)

    @cached_property
    def fine_runner(self) -> Runner:
        """For an encoder's short texts: a graph that rounds activations less, for half as much work again."""
        metadata = Metadata(self.metadata.typed | {self.config.full_key("outliers_apart"): True})
        states = assemble(metadata, self.file.tensors, self.adapters.factors)
        return Runner(
            states, CacheLayout(states.graph, *self.runner.storage.layout.types), self.store, self.adapters.numbers
        )

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a schedule file says of its model. Every quantisation of a model has the same."""
        return {
            "name": str(self.metadata.get("general.name", self.file.path.stem)),
            "architecture": self.config.architecture,
            "block_count": self.config.layer_count,
            "embedding_length": self.config.integer("embedding_length"),
            "expert_count": max((mixture.experts for mixture in self.graph.mixtures.values()), default=0),
            "vocab_size": self.vocab_size,
        }

    def context_size(self, ctx_size: int | None) -> int:
        """None or 0 is the model's own length. The cache grows with use, so a large context costs nothing."""
        most = self.most_context
        if ctx_size is not None and (not hasattr(ctx_size, "__index__") or not 0 <= ctx_size <= most):
            raise InputError(f"the context size is {ctx_size!r:.40}; expected 1 to {most}, or 0 for the model's")
        return int(ctx_size or self.context_length)

    def _rules(self, counts: Sequence[int]) -> ScheduleRules:
        drafts = self.config.block_count - self.config.layer_count
        return ScheduleRules(self.graph.mixtures, counts, drafts, self.identity)

    def _stored_schedule(self, count_key: str) -> Schedule:
        mixtures, stored = self.graph.mixtures, self.file.metadata
        trained = [mixtures[layer].count if layer in mixtures else 0 for layer in range(self.config.layer_count)]
        if not mixtures or TRAINED_KEY not in stored:
            return Schedule(trained, model=self.identity)
        try:
            options: dict[str, Any] = (
                parse_document(str(stored[SCHEDULE_KEY]), SCHEDULE_KEY, {}) if SCHEDULE_KEY in stored else {}
            )
            counts = stored.get(COUNTS_KEY, stored.get(count_key, trained))
            # Counts that are stored alone mean plain top-k.
            options = {"expert_rescale": False} | options | {"expert_layers": counts}
            return self._rules(trained).make(**options)
        except ScheduleError as error:
            raise ModelError(f"the schedule in the file's metadata is damaged: {error}") from None

    def _check_vocabulary(self) -> None:
        tokens = self.metadata.get("tokenizer.ggml.tokens", ())
        if isinstance(tokens, Sequence) and len(tokens) > self.vocab_size:
            raise ModelError(
                f"tokenizer.ggml.tokens has {len(tokens)} entries; token_embd.weight has {self.vocab_size} rows"
            )
