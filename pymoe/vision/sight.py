"""A model's sight: its vision encoder, which puts images in prompts."""

import hashlib
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pymoe.chat.template import Prompt
from pymoe.engine.cache import Context, Storage
from pymoe.engine.engine import Engine
from pymoe.engine.layout import CacheLayout
from pymoe.engine.patching import site_of
from pymoe.engine.product import Product
from pymoe.engine.program import Run
from pymoe.engine.stretches import Patch, Picture
from pymoe.errors import InputError, ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import ModelFile
from pymoe.kernels.isa import dequantize
from pymoe.text.tokenizer import Tokenizer
from pymoe.vision.gemma4 import Gemma4
from pymoe.vision.images import ImageSource, read_image
from pymoe.vision.llama4 import Llama4
from pymoe.vision.qwen import Qwen
from pymoe.vision.smolvlm import SmolVlm
from pymoe.vision.tower import Tower

TOWERS: tuple[type[Tower], ...] = (Gemma4, Llama4, Qwen, SmolVlm)


def has_image_tokens(tokenizer: Tokenizer) -> bool:
    """Whether any encoder could fit a model with that vocabulary."""
    return any(_is_control(tokenizer, tower.pad) for tower in TOWERS)


def _is_control(tokenizer: Tokenizer, token: str) -> bool:
    return list(tokenizer.controls.split(token)) != [token]


class Sight:
    """`path` is an `mmproj` file. Any thread may use it."""

    def __init__(self, engine: Engine, path: Path, most_tokens: int | None = None) -> None:
        self._engine, file = engine, ModelFile(path, companion="clip")
        config = Config({key.replace("clip.vision.", "clip.", 1): value for key, value in file.metadata.items()})
        kind = config.text("projector_type", "none")
        if not (tower := next((each for each in TOWERS if each.projector_type == kind), None)):
            known = ", ".join(each.projector_type for each in TOWERS)
            raise ModelError(f"{path} has a vision encoder of the type {kind!r:.40}; pymoe runs {known}")
        try:
            self._tower = tower(config, {name.removeprefix("v."): t for name, t in file.tensors.items()}, most_tokens)
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from None
        self._check_fit(path)
        self.marker, (self._placeholder,), (self._pad,) = (
            tower.marker,
            self._ids(tower.placeholder),
            self._ids(tower.pad),
        )
        settings = sorted((key, np.asarray(value).tolist()) for key, value in config.metadata.items())
        self._identity = repr([file.fingerprint, os.stat(file.path).st_mtime_ns, settings, most_tokens])
        self._storage = Storage(CacheLayout(self._tower.states.graph))
        self._projector = Product(self._tower.embeddings, engine.store)

    def read(self, given: Any, where: str) -> ImageSource:
        """Raises for an image that could not be shown."""
        self._tower.layout((source := read_image(given, where)).size)
        return source

    def shown(self, prompt: Prompt, sources: Sequence[ImageSource]) -> Prompt:
        """A prompt that has a marker for each image, with the images' own tokens in those places."""
        places = [place for place, token in enumerate(prompt.ids) if token == self._placeholder]
        if len(places) != len(sources):
            raise InputError(f"the conversation has {len(sources)} images, but the chat template shows {len(places)}")
        ids, marks, pictures, done = list[int](), np.array(prompt.marks, int), [], 0
        for place, source in zip(places, sources, strict=True):
            text, grid = self._tower.layout(source.size)
            own, ids = self._ids(text), ids + prompt.ids[done:place]
            first, stop = own.index(self._pad), len(own) - own[::-1].index(self._pad)
            key = hashlib.sha256((self._identity + source.digest).encode()).hexdigest()
            together = self._tower.is_seen_together(self._engine.runner.logits)
            if together and stop - first > (most := self._engine.runner.batch_tokens):
                raise InputError(
                    f"an image takes {stop - first} tokens, but a step holds {most}; lower image_max_tokens"
                )
            picture = Picture(key, stop - first, partial(self._encode, source, own[first:stop]), grid, together)
            pictures.append((len(ids) + first, picture))
            marks[marks > len(ids)] += len(own) - 1
            ids, done = ids + own, place + 1
        return prompt._replace(ids=ids + prompt.ids[done:], marks=tuple(marks.tolist()), pictures=tuple(pictures))

    def _ids(self, text: str) -> list[int]:
        return self._engine.tokenizer.encode(text, add_special=False, continues=True)

    def _check_fit(self, path: Path) -> None:
        tower, model = self._tower, self._engine.runner.logits
        patches = tower.patches(model, np.zeros((1, tower.embeddings.size), np.float32))
        for name, (_, rows) in patches.items():
            if name not in model.graph.names or model.graph.names[name].size != rows.shape[1]:
                raise ModelError(f"{path} is for another model: this one has no {name} of {rows.shape[1]} values")
        for token in tower.placeholder, tower.pad:
            if not _is_control(self._engine.tokenizer, token):
                raise ModelError(f"{path} is for another model: this one lacks the control token {token}")

    def _encode(self, source: ImageSource, ids: list[int]) -> list[Patch]:
        """The patches for an image's tokens. Those that only divide its tiles keep their own embeddings."""
        tower, model, encoder, features = self._tower, self._engine.runner.logits, None, []
        for rows in map(tower.rows, tower.tiles(source.pixels())):
            encoder = encoder or Product(tower.states, self._engine.store, len(rows), layout=self._storage.layout)
            context = Context(self._storage, None)  # type: ignore[arg-type]
            run = Run([0] * len(rows), wanted=len(rows), pages=context.make_room(len(rows)), together=True)
            features.append(self._projector(tower.merged(encoder.run(rows, [run], groups=1))))
        table = model.graph.names["token_embd"].op.matrices[0]
        is_pad, patches = np.equal(ids, self._pad), []
        for name, (adds, rows) in tower.patches(model, np.concatenate(features)).items():
            if not np.isfinite(rows).all():
                raise ModelError("the vision encoder gave NaN or infinity; its weights may be damaged")
            if not is_pad.all():
                rows, squares = dequantize(table.slices[0][ids], table.format), rows
                rows[is_pad] = squares
            patches.append(Patch(name, adds, rows.reshape(len(ids), site_of(model.graph, name).value.head_count, -1)))
        return patches
