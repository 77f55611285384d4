"""The conversion itself: threads encode runs of rows, and the writer takes them in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pymoe.checkpoints.weight import Weight, stored_weight
from pymoe.convert.checkpoint import Checkpoint
from pymoe.convert.recipes import MXFP4_FILE_TYPE, choose_formats, recipe_named
from pymoe.convert.vocabulary import sampling_keys, vocabulary_keys
from pymoe.errors import InputError, ModelError
from pymoe.files.config import Config
from pymoe.files.formats import Format
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, check_output, write_gguf
from pymoe.kernels.quantize import quantize
from pymoe.progress import progress_bar
from pymoe.system import default_threads

# 4 MB as floats: long enough to hide Python's share of the work, and short enough to stay in cache.
_VALUES_PER_PIECE = 1 << 20
_QUANTIZATION_VERSION = 2


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = "Q4_K_M",
    threads: int | None = None,
    progress: bool = False,
    name: str | None = None,
) -> None:
    """Write a checkpoint folder or a GGUF model to `out`, whole or not at all. `name` is a checkpoint's title."""
    recipe = recipe_named(type)
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}; expected a count of at least 1")
    metadata, weights = _read_checkpoint(Path(source), name) if os.path.isdir(source) else _read_gguf(Path(source), out)
    config = Config(metadata)
    formats = choose_formats(recipe, weights, config.block_count, config.integer("expert_count", 0))
    has_mxfp4 = any(format.name == "MXFP4" for format in formats.values())
    metadata["general.file_type"] = MXFP4_FILE_TYPE if has_mxfp4 else recipe.file_type
    metadata["general.quantization_version"] = _QUANTIZATION_VERSION

    threads = threads or default_threads()
    jobs = (
        partial(_encode, name, weight, formats[name], matrix, rows)
        for name, weight in weights.items()
        for matrix in range(weight.count)
        for rows in _runs(weight)
    )
    with ThreadPoolExecutor(threads) as workers:
        pieces = _in_order(workers, jobs, ahead=2 * threads)
        tensors = {
            name: PendingTensor(formats[name], weight.shape, partial(islice, pieces, weight.count * len(_runs(weight))))
            for name, weight in weights.items()
        }
        total = sum(tensor.nbytes for tensor in tensors.values())
        with progress_bar(f"converting to {type.upper()}", total, "B", progress) as advance:
            write_gguf(out, metadata, tensors, advance)


def _read_checkpoint(folder: Path, name: str | None) -> tuple[dict[str, Any], dict[str, Weight]]:
    checkpoint = Checkpoint(folder)
    general = {"general.type": "model", "general.name": name or folder.resolve().name}
    return checkpoint.metadata | general | sampling_keys(checkpoint) | vocabulary_keys(checkpoint), checkpoint.tensors


def _read_gguf(path: Path, out: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Weight]]:
    with ModelFile(path) as file:
        check_output(file, out)
        if not file.tensors:
            raise ModelError(f"{path} holds only a vocabulary; there are no weights to convert")
        weights = {name: stored_weight(t.path, t.offset, t.format, t.shape) for name, t in file.tensors.items()}
        return dict(file.metadata.typed), weights


def _runs(weight: Weight) -> list[slice]:
    length = max(_VALUES_PER_PIECE // weight.width, 1)
    return [slice(start, start + length) for start in range(0, weight.height, length)]


def _encode(name: str, weight: Weight, format: Format, matrix: int, rows: slice) -> np.ndarray:
    if weight.format == format:
        return np.ascontiguousarray(weight.read(matrix, rows))
    try:
        values = weight.values(matrix, rows)
        if format.name == "F16" and (largest := max(values.max(), -values.min())) > np.finfo(np.float16).max:
            raise InputError(f"F16 cannot hold a value of magnitude {largest:g}")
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
