"""Opening a model: from a name and settings to a `Model`."""

import os
from collections.abc import Mapping
from typing import Any

from pymoe.engine.engine import Engine
from pymoe.generation.drafts.sources import DraftSources
from pymoe.model import Model
from pymoe.placement.choice import placement_for
from pymoe.schedules.rules import ExpertLayers
from pymoe.sources.paths import resolve


def load(
    source: str | os.PathLike[str],
    expert_layers: ExpertLayers | None = None,
    threads: int | None = None,
    override_kv: Mapping[str, Any] | None = None,
    memory_budget: int | str | None = None,
    *,
    ctx_size: int | None = None,
    cache_type_k: str = "i16",
    cache_type_v: str = "i16",
    prefer_resident: float = 0,
    progress: bool = False,
    parallel: int | None = None,
    cache_ram: int | str | None = None,
    chat_template: str | None = None,
    draft: str = "auto",
    draft_model: str | os.PathLike[str] | None = None,
    exact_head: bool = False,
    repack: bool = False,
) -> Model:
    """Open a GGUF file, a checkpoint folder or a Hub id. `progress` shows downloads and conversions on a terminal.

    Under a `memory_budget`, such as "4G", experts are read from the disk as they are picked. A model that does not fit
    gets one unless it is "off". `prefer_resident` then gives experts in memory that lead in the router's logits.
    Up to `parallel` replies share each step, and earlier prompts are kept for reuse in up to `cache_ram` bytes.
    `draft` says where guesses of the next tokens come from, and `draft_model` is a draft head or a small model for
    them. `exact_head` multiplies by the whole output matrix in every step. `repack` copies the weights into an
    order that is quicker with AVX2.
    """
    place = placement_for(memory_budget, prefer_resident, repack)
    engine = Engine(resolve(source, progress), threads, override_kv, (cache_type_k, cache_type_v), place)
    drafts = DraftSources(
        engine, draft, None if draft_model is None else resolve(draft_model, progress, heads=True), exact_head
    )
    return Model(
        engine,
        expert_layers,
        ctx_size,
        parallel=parallel,
        cache_ram=cache_ram,
        chat_template=chat_template,
        drafts=drafts,
    )
