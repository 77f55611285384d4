"""Opening a model: from a name and settings to a `Model`."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pymoe.engine.engine import Engine
from pymoe.errors import InputError, ModelError
from pymoe.generation.drafts.sources import DraftSources
from pymoe.graph.matrix import Matrix
from pymoe.model import Model
from pymoe.placement.choice import Placement
from pymoe.schedules.rules import ExpertLayers
from pymoe.sources.companions import Name, resolve_adapters, resolve_projector
from pymoe.sources.paths import resolve

if TYPE_CHECKING:
    from pymoe.vision.sight import Sight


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
    cache_dir: str | os.PathLike[str] | None = None,
    cache_dir_size: int | str | None = None,
    chat_template: str | None = None,
    draft: str = "auto",
    draft_model: str | os.PathLike[str] | None = None,
    exact_head: bool = False,
    repack: bool | Literal["auto"] = "auto",
    distributed: bool = False,
    lora: Name | Mapping[str, Name] | None = None,
    mmproj: Name | Literal[False] | None = None,
    image_max_tokens: int | None = None,
) -> Model:
    """Open a GGUF file, a checkpoint folder or a Hub id. `progress` shows downloads and conversions on a terminal.

    Under a `memory_budget`, such as "4G", experts are read from the disk as they are picked. A model that does not fit
    gets one unless it is "off". `prefer_resident` then gives experts in memory that lead in the router's logits.
    `repack` copies the weights into the layout that this CPU reads fastest: now, never, or with "auto" in the
    background if they fit. Up to `parallel` replies share each step, and earlier prompts are kept for reuse in up to
    `cache_ram` bytes, and in up to `cache_dir_size` bytes of `cache_dir` if one is given. `draft` says where guesses of
    the next tokens come from, and `draft_model` is a draft head or a small model for them. With `exact_head`,
    no rough copy of the output matrix is made to guess from. Tokens are the same either way.

    `lora` is an adapter for every call, or several by name for calls to choose from. `mmproj` is the vision encoder: a
    checkpoint's or a repository's own is found when the first image comes, unless this is False. Images are scaled
    to at most `image_max_tokens`.

    With `distributed`, the ranks of an MPI job share the model. The call returns on rank 0 alone: the others work for
    it until it exits, and then exit too.
    """
    settings: dict[str, Any] = locals().copy()  # what a pickle of the model holds
    settings |= {name: _anchored(settings[name]) for name in ("source", "draft_model", "lora", "mmproj")}
    settings |= {"expert_layers": None, "progress": False}
    if isinstance(cache_dir, str | os.PathLike):
        settings["cache_dir"] = os.path.abspath(os.path.expanduser(cache_dir))
    if cache_dir is not None and distributed:
        raise InputError("cache_dir cannot be used under MPI: the other ranks would lack the contexts that it restores")
    if cache_dir is not None and prefer_resident:
        raise InputError("cache_dir cannot be used with prefer_resident, whose routing depends on what ran before")
    placement, cache_types = Placement(memory_budget, prefer_resident, repack), (cache_type_k, cache_type_v)
    leader = None
    if distributed:
        from pymoe.placement.mpi.job import join

        leader = join(source, threads is None)
    path = resolve(source, progress, override_kv=override_kv)
    draft_path = None if draft_model is None else resolve(draft_model, progress, heads=True)
    adapters = resolve_adapters(lora, progress)
    if image_max_tokens is not None and (not hasattr(image_max_tokens, "__index__") or image_max_tokens < 1):
        raise InputError(f"image_max_tokens is {image_max_tokens!r:.40}; expected a count from 1 up")

    def settle(engine: Engine, shares: Collection[Matrix] = (), processes: int = 1) -> DraftSources:
        drafts = DraftSources(engine, draft, draft_path, partial(placement.has_room, engine))
        placement.apply(engine, drafts.weights, None if exact_head else drafts.prepare_guesses(), shares, processes)
        return drafts

    if leader:
        name = os.fspath(source)
        engine, drafts = leader.open(name, path, threads, override_kv, cache_types, placement, adapters, settle)
    else:
        drafts = settle(engine := Engine(path, threads, override_kv, cache_types, adapters=adapters))
    settings["override_kv"] = engine.overrides
    model = Model(
        engine,
        expert_layers,
        ctx_size,
        parallel=parallel,
        cache_ram=cache_ram,
        cache_dir=cache_dir,
        cache_dir_size=cache_dir_size,
        chat_template=chat_template,
        drafts=drafts,
        find_sight=partial(_sight, engine, settings["source"], settings["mmproj"], image_max_tokens, progress),
        reopen=None if distributed else partial(load, **settings),
    )
    if mmproj not in (None, False) and not model.generator.sight:
        raise ModelError(f"{mmproj} has no vision encoder that pymoe runs")
    return model


def _sight(engine: Engine, source: Name, mmproj: Any, most_tokens: int | None, progress: bool) -> "Sight | None":
    from pymoe.vision.sight import Sight, has_image_tokens

    if mmproj is False or (mmproj is None and not has_image_tokens(engine.tokenizer)):
        return None
    own = engine.file.path if mmproj is None else None
    path = resolve_projector(source if own else mmproj, own, progress)
    return Sight(engine, path, most_tokens) if path else None


def _anchored(source: object) -> object:
    """A name that means the same model in any working directory."""
    if isinstance(source, Mapping):
        return {name: _anchored(each) for name, each in source.items()}
    return os.path.abspath(source) if isinstance(source, str | os.PathLike) and os.path.exists(source) else source
