"""The conversion itself: threads encode runs of rows, and the writer takes them in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from pymoe.checkpoints.weight import Weight, stored_weight
from pymoe.convert.checkpoint import Checkpoint
from pymoe.convert.imatrix import ImportanceFile
from pymoe.convert.recipes import MXFP4_FILE_TYPE, RECIPES, Recipe, choose_formats, recipe_named
from pymoe.convert.vocabulary import sampling_keys, vocabulary_keys
from pymoe.crew import Crew
from pymoe.errors import InputError, ModelError
from pymoe.files.atomic import refuse_replacing
from pymoe.files.config import Config
from pymoe.files.formats import Format
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, write_gguf
from pymoe.kernels.quantize import quantize
from pymoe.kernels.rounding import ROUNDED, Importance, round_matrix
from pymoe.progress import progress_bar
from pymoe.system import default_threads

# 4 MB as floats: long enough to hide Python's share of the work, and short enough to stay in cache.
_VALUES_PER_PIECE = 1 << 20
_QUANTIZATION_VERSION = 2

#: From a tensor's name and the number of one of its matrices.
ImportanceOf = Callable[[str, int], Importance | None]
#: Metadata, weights, and the files that must not be written over.
_Model = tuple[dict[str, Any], dict[str, Weight], list[Path]]


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = "Q4_K_M",
    threads: int | None = None,
    progress: bool = False,
    name: str | None = None,
) -> None:
    """Write a checkpoint folder or a GGUF model to `out`, whole or not at all. `name` is a checkpoint's title."""
    Conversion(source, type, threads, progress, name).write(out)


class Conversion:
    """A model, and the `formats` and `metadata` that it is to be written with."""

    def __init__(
        self, source: str | os.PathLike[str], type: str, threads: int | None, progress: bool, name: str | None = None
    ) -> None:
        recipe = recipe_named(type)
        if threads is not None and threads < 1:
            raise InputError(f"threads is {threads}; expected a count of at least 1")
        self.threads, self.progress = threads or default_threads(), progress
        self.metadata, self.weights, self.inputs = (
            _read_checkpoint(Path(source), name) if os.path.isdir(source) else _read_gguf(Path(source))
        )
        self._follow(recipe)

    def as_type(self, type: str, uniform: bool = False) -> "Conversion":
        """A copy under another recipe. With `uniform`, the head has no more bits than the rest."""
        other, recipe = copy(self), recipe_named(type)
        other._follow(replace(recipe, head=recipe.base) if uniform else recipe)
        return other

    def label_as(self, format: str) -> None:
        """For a mixture that no recipe describes."""
        self.metadata["general.file_type"] = next(
            (r for r in RECIPES.values() if r.base == format), RECIPES["Q5_K_S"]
        ).file_type

    def write(self, out: str | os.PathLike[str], importance: ImportanceOf | None = None) -> None:
        refuse_replacing(out, *self.inputs)
        weights = self.weights
        if isinstance(importance, ImportanceFile):
            importance.warn_of_missing(name for name, format in self.formats.items() if format.name in ROUNDED)
            weights = importance.grouped(weights)
        # Feedback costs a factorisation for each matrix, and its products are quicker on many rows.
        runs = {name: _runs(weight, _VALUES_PER_PIECE * (16 if importance else 1)) for name, weight in weights.items()}
        jobs = (
            partial(_encode, name, weight, self.formats[name], matrix, rows, importance)
            for name, weight in weights.items()
            for matrix in range(weight.count)
            for rows in runs[name]
        )
        with Crew(self.threads) as workers, threadpool_limits(1):
            pieces = _in_order(workers, jobs, ahead=2 * self.threads)
            tensors = {
                name: PendingTensor(
                    self.formats[name], weight.shape, partial(islice, pieces, weight.count * len(runs[name]))
                )
                for name, weight in weights.items()
            }
            total = sum(tensor.nbytes for tensor in tensors.values())
            with progress_bar("converting", total, "B", self.progress) as advance:
                write_gguf(out, self.metadata, tensors, advance)

    def _follow(self, recipe: Recipe) -> None:
        config = Config(self.metadata)
        self.formats = choose_formats(recipe, self.weights, config.block_count, config.integer("expert_count", 0))
        has_mxfp4 = any(format.name == "MXFP4" for format in self.formats.values())
        self.metadata = self.metadata | {
            "general.file_type": MXFP4_FILE_TYPE if has_mxfp4 else recipe.file_type,
            "general.quantization_version": _QUANTIZATION_VERSION,
        }


def _read_checkpoint(folder: Path, name: str | None) -> _Model:
    checkpoint = Checkpoint(folder)
    general = {"general.type": "model", "general.name": name or folder.resolve().name}
    return (
        checkpoint.metadata | general | sampling_keys(checkpoint) | vocabulary_keys(checkpoint),
        checkpoint.tensors,
        [folder],
    )


def _read_gguf(path: Path) -> _Model:
    with ModelFile(path) as file:
        if not file.tensors:
            raise ModelError(f"{path} holds only a vocabulary; there are no weights to convert")
        weights = {name: stored_weight(t.path, t.offset, t.format, t.shape) for name, t in file.tensors.items()}
        return dict(file.metadata.typed), weights, file.paths[1:]  # the copy may take the place of the model


def _runs(weight: Weight, values: int) -> list[slice]:
    length = max(values // weight.width, 1)
    return [slice(start, start + length) for start in range(0, weight.height, length)]


def _encode(
    name: str, weight: Weight, format: Format, matrix: int, rows: slice, importance: ImportanceOf | None
) -> np.ndarray:
    if weight.format == format:
        return np.ascontiguousarray(weight.read(matrix, rows))
    try:
        values = weight.values(matrix, rows)
        if format.name == "F16" and (largest := max(values.max(), -values.min())) > np.finfo(np.float16).max:
            raise InputError(f"F16 cannot hold a value of magnitude {largest:g}")
        if importance and format.name in ROUNDED and (known := importance(name, matrix)):
            return round_matrix(values, format, known)
        return quantize(values, format, threads=1)
    except InputError as error:
        raise ModelError(f"{name}: {error}") from None


def _in_order(workers: Executor, jobs: Iterable[Callable[[], np.ndarray]], ahead: int) -> Iterator[np.ndarray]:
    """As `Executor.map`, but with at most `ahead` results waiting, however slow the disk."""
    waiting: deque[Future[np.ndarray]] = deque()
    for job in jobs:
        waiting.append(workers.submit(job))
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()
