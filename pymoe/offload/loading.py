"""A transformers model with pymoe's routed experts in place of its own."""

import os
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub

from pymoe.checkpoints.safetensors import read_index
from pymoe.convert.checkpoint import Description
from pymoe.engine.policy import Policy
from pymoe.engine.threads import workers
from pymoe.errors import ModelError, PymoeError
from pymoe.files.model_file import ModelFile
from pymoe.offload.blocks import fit
from pymoe.offload.compute import LayerExperts
from pymoe.offload.dense import DenseModel
from pymoe.offload.module import Experts
from pymoe.offload.storage import checked_type
from pymoe.offload.weights import CheckpointExperts
from pymoe.schedules.rules import ExpertLayers
from pymoe.sources.paths import Source

_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "force_download", "local_files_only")


def from_pretrained(
    checkpoint: str | os.PathLike[str],
    experts: str | os.PathLike[str] | None = "Q4_K",
    expert_layers: ExpertLayers | None = None,
    *,
    rescale: bool | None = None,
    threads: int | None = None,
    **transformers_arguments: Any,
) -> Any:
    """`AutoModelForCausalLM.from_pretrained` for a folder or a Hub id, with the routed experts on pymoe's kernels.

    `experts` is a type to store them in, None for the checkpoint's own, or a GGUF file of the same model. A schedule
    that the file holds is the default. `rescale=False` makes a count transformers' plain top-k.
    """
    is_file = isinstance(experts, os.PathLike) or (isinstance(experts, str) and experts.lower().endswith(".gguf"))
    type = None if is_file or experts is None else checked_type(experts, ", None, or a GGUF file")
    workers(threads)  # refuses a bad count before the slow part
    file = ModelFile(Path(experts).expanduser()) if is_file and experts else None
    files = _Files(checkpoint, transformers_arguments)
    description = Description(files.settings())
    description.check_settings()
    description.check_index()
    dense = DenseModel(description, transformers_arguments)

    source = CheckpointExperts(folder := files.weights())
    mapped = source.mapped(file) if file else None
    policy = Policy(source.schedule(expert_layers, rescale, file), source.mixtures)
    model, blocks, report = dense.load(source.checkpoint)
    if set(blocks) != set(source.mixtures):
        raise ModelError(f"{folder} has experts in layers {list(source.mixtures)}, but transformers in {list(blocks)}")
    for layer, network in (mapped or source.converted(type, threads)).items():
        fit(*blocks[layer], Experts._around(LayerExperts(network, threads)).eval(), source.mixtures[layer], policy)
    model.save_pretrained = _refuse_to_save
    return (model, report) if transformers_arguments.get("output_loading_info") else model


class _Files:
    """A checkpoint's folder. From the Hub, its settings come first, so that a refusal costs no download of weights."""

    def __init__(self, checkpoint: str | os.PathLike[str], arguments: dict[str, Any]) -> None:
        """Takes the `arguments` that concern finding the files."""
        self._source, self._subfolder = Source.parse(checkpoint), arguments.pop("subfolder", "")
        self._options = {name: arguments.pop(name) for name in _HUB_ARGUMENTS if name in arguments}

    def settings(self) -> Path:
        self._folder = self._with("*.json", "*.jinja")
        if not (self._folder / "config.json").is_file():
            raise ModelError(
                f"{self._folder} is not a checkpoint folder with a config.json; a GGUF file goes in `experts`"
            )
        return self._folder

    def weights(self) -> Path:
        return self._with("model*.safetensors", *{*read_index(self._folder, required=False).values()})

    def _with(self, *patterns: str) -> Path:
        place, wanted = self._source.place, [os.path.join(self._subfolder, pattern) for pattern in patterns]
        if self._source.is_local:
            return Path(place, self._subfolder)
        try:
            snapshot = Path(huggingface_hub.snapshot_download(place, allow_patterns=wanted, **self._options))
        except Exception as error:  # those of the client's HTTP library have no narrower base in common
            raise ModelError(f"cannot get {place} from the Hugging Face Hub: {' '.join(str(error).split())}") from error
        self._options["revision"] = snapshot.name  # the weights must come from the same commit
        return snapshot / self._subfolder


def _refuse_to_save(*arguments: object, **named: object) -> NoReturn:
    raise PymoeError(
        "the saved model would lack its experts; to keep them quantised, write a GGUF with `pymoe convert`"
    )
