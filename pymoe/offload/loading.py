"""Loading a transformers model without its routed experts, and giving it ours."""

import os
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel

from pymoe.engine.policy import Policy
from pymoe.engine.threads import workers
from pymoe.errors import ModelError, PymoeError
from pymoe.files.model_file import ModelFile
from pymoe.offload.blocks import fit, moe_blocks
from pymoe.offload.compute import LayerExperts
from pymoe.offload.module import Experts
from pymoe.offload.storage import checked_type
from pymoe.offload.weights import CheckpointExperts
from pymoe.schedules.rules import ExpertLayers
from pymoe.sources.paths import Source

_HUB_ARGUMENTS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
#: A config would take these for its own fields.
_LOADING_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config")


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
    folder = _folder(checkpoint, transformers_arguments)
    source = CheckpointExperts(folder)
    if lack := source.checkpoint.family.transformers_lacks:
        raise ModelError(f"{folder}: transformers {lack}; use pymoe.load")
    file = ModelFile(Path(experts).expanduser()) if is_file and experts else None
    mapped = source.mapped(file) if file else None
    policy = Policy(source.schedule(expert_layers, rescale, file), source.mixtures)

    loaded = _load_without_experts(folder, transformers_arguments)
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # as with `output_loading_info`
    blocks = moe_blocks(model)
    if set(blocks) != set(source.mixtures):
        raise ModelError(f"{folder} has experts in layers {list(source.mixtures)}, but transformers in {list(blocks)}")
    for layer, network in (mapped or source.converted(type, threads)).items():
        fit(*blocks[layer], Experts._around(LayerExperts(network, threads)).eval(), source.mixtures[layer], policy)
    model.save_pretrained = _refuse_to_save
    return loaded


def _folder(checkpoint: str | os.PathLike[str], arguments: dict[str, Any]) -> Path:
    """Takes the arguments that concern finding the files."""
    source, subfolder = Source.parse(checkpoint), arguments.pop("subfolder", "")
    place, options = source.place, {name: arguments.pop(name) for name in _HUB_ARGUMENTS if name in arguments}
    if not source.is_local:
        patterns = [os.path.join(subfolder, pattern) for pattern in ("*.json", "*.jinja", "model*.safetensors")]
        try:
            place = huggingface_hub.snapshot_download(place, allow_patterns=patterns, **options)
        except Exception as error:  # those of the client's HTTP library have no narrower base in common
            raise ModelError(f"cannot get {place} from the Hugging Face Hub: {' '.join(str(error).split())}") from error
    folder = Path(place, subfolder)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{folder} is not a checkpoint folder with a config.json; a GGUF file goes in `experts`")
    return folder


def _load_without_experts(folder: Path, arguments: dict[str, Any]) -> Any:
    """transformers builds a model with no memory behind it, and then reads only the tensors that the model has."""
    loading = {name: arguments.pop(name) for name in _LOADING_ARGUMENTS if name in arguments}
    # Code from the checkpoint could lay out its blocks in any way.
    arguments["trust_remote_code"] = False
    try:
        config = arguments.pop("config", None)
        if config is None:
            config, arguments = AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **arguments)
        usual = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    except (KeyError, ValueError) as error:
        raise ModelError(f"transformers has no language model for {folder}: {str(error).splitlines()[0]}") from None
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        del config.quantization_config  # it concerns the experts alone

    def build(model: PreTrainedModel, *positional: Any, **named: Any) -> None:
        model.__class__ = usual
        usual.__init__(model, *positional, **named)
        for _, block in moe_blocks(model).values():
            block.experts = torch.nn.Identity()
        model._keys_to_ignore_on_load_unexpected = {r"\.experts\.", *(model._keys_to_ignore_on_load_unexpected or ())}

    # transformers looks classes up by name and module.
    hollow = type(usual.__name__, (usual,), {"__init__": build, "__module__": usual.__module__})

    class Loader(AutoModelForCausalLM):
        _model_mapping: Any = {type(config): hollow}  # noqa: RUF012

    return Loader.from_pretrained(folder, config=config, **arguments | loading)


def _refuse_to_save(*arguments: object, **named: object) -> NoReturn:
    raise PymoeError(
        "the saved model would lack its experts; to keep them quantised, write a GGUF with `pymoe convert`"
    )
