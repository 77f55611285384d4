"""The part of a model that stays in PyTorch: loading it with transformers, without its routed experts."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    GenerationConfig,
    PreTrainedModel,
)
from transformers import __version__ as transformers_version

from pymoe.checkpoints.safetensors import weight_files
from pymoe.checkpoints.settings import read_json
from pymoe.checkpoints.weight import Weight
from pymoe.convert.checkpoint import Checkpoint, Description
from pymoe.errors import ModelError

_EXPERTS = re.compile(r"(?P<layer>(?:.*\.)?layers\.(?P<index>[0-9]+))\.(?:\w+\.)?experts")
_WITH_TOWER = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
_VISION = re.compile(r"(?:^|\.)vis(?:ion|ual)")
#: A config would take these for its own fields.
_LOADING_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config", "output_loading_info")


class DenseModel:
    """Making one reads only config.json, and refuses a model that transformers cannot run."""

    def __init__(self, description: Description, arguments: dict[str, Any]) -> None:
        folder, self._name = description.folder, f"transformers {transformers_version}"
        if lack := description.family.transformers_lacks:
            raise ModelError(f"{folder}: transformers {lack}; use pymoe.load")
        # Code from the checkpoint could lay out its blocks in any way.
        arguments = arguments | {"trust_remote_code": False}
        loading = {name: arguments.pop(name) for name in _LOADING_ARGUMENTS if name in arguments}
        if (config := arguments.pop("config", None)) is None:
            config, arguments = self._read_config(folder, arguments)
        #: Whether transformers has the family only together with a vision tower.
        self._needs_tower = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        if self._needs_tower and not (config := _with_tower(text_only := config)):
            raise ModelError(f"{folder}: {self._name} has no class that generates for {text_only.model_type} models")
        self._class = (_WITH_TOWER if self._needs_tower else MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
        if self._class.config_class is config.sub_configs.get("text_config"):
            config = _inheriting(config.get_text_config(), config, "quantization_config")
        self._config, self._arguments = config, arguments | loading

    def load(self, checkpoint: Checkpoint) -> tuple[Any, dict[int, tuple[Any, Any]], dict[str, Any]]:
        """The model; by index, each decoder layer with the block that lacks its `experts`; and transformers' report.

        transformers builds a model with no memory behind it, and then reads only the tensors that the model has.
        """
        usual, places = self._class, {}
        drops_tower = self._needs_tower and not any(map(_VISION.search, checkpoint.stored))

        def build(model: PreTrainedModel, *positional: Any, **named: Any) -> None:
            model.__class__ = usual
            try:
                usual.__init__(model, *positional, **named)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise ModelError(
                    f"{checkpoint.folder}: {self._name} cannot build {usual.__name__}: {error!r}"
                ) from error
            for name, part in list(model.base_model.named_children()) if drops_tower else ():
                if part is not model.get_decoder():  # it would be filled with random values
                    setattr(model.base_model, name, None)
            for match in filter(None, [_EXPERTS.fullmatch(name) for name, _ in model.named_modules()]):
                places[int(match["index"])] = match["layer"], (block := match[0].rpartition(".")[0])
                # An empty stand-in would not do: transformers' quantisers replace any module of this name.
                del model.get_submodule(block).experts
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {r"\.experts\.", *ignored}

        # transformers looks classes up by name and module.
        hollow: Any = type(usual.__name__, (usual,), {"__init__": build, "__module__": usual.__module__})
        place, arguments = self._weights(checkpoint)
        if drops_tower and not any("language_model." in name for name in checkpoint.stored):
            arguments = {"key_mapping": {r"^model\.": "model.language_model."}} | arguments
        model, report = hollow.from_pretrained(place, config=self._config, **arguments | {"output_loading_info": True})
        model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
        self._refuse_missing(model, report["missing_keys"], checkpoint.folder)
        blocks = {index: tuple(map(model.get_submodule, names)) for index, names in places.items()}
        return model, blocks, report

    def _read_config(self, folder: Path, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (kind := read_json(folder / "config.json").get("model_type")) not in CONFIG_MAPPING:
            raise ModelError(f"{folder}: {self._name} lacks the model type {kind!r:.60}; use pymoe.load")
        try:
            return AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **arguments)
        except Exception as error:  # each config class checks its settings in its own way
            raise ModelError(f"{folder}: {self._name} refuses config.json: {' '.join(str(error).split())}") from error

    def _weights(self, checkpoint: Checkpoint) -> tuple[Path | None, dict[str, Any]]:
        """Where transformers is to find the weights, and its other arguments.

        Unless a `quantization_config` asks for transformers' FP8 layers, pymoe dequantises FP8 matrices for it. Its own
        dequantiser infers a tile's size from the number of tiles, which is wrong wherever the last tile is partial.
        """
        folder, config = checkpoint.folder, self._config
        if self._arguments.get("quantization_config") or not getattr(config, "quantization_config", None):
            return folder, self._arguments
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        if checkpoint.settings.section("quantization_config").text("quant_method") == "mxfp4":
            return folder, self._arguments  # it concerns the experts alone
        config.dtype = config.dtype or torch.bfloat16
        given: dict[str, Any] = {"state_dict": _dequantised(checkpoint)}
        if (folder / "generation_config.json").exists():
            given["generation_config"] = GenerationConfig.from_pretrained(folder)
        return None, given | self._arguments

    def _refuse_missing(self, model: Any, missing: set[str], folder: Path) -> None:
        """transformers leaves weights that it does not find at random values. A vision tower may be absent."""
        needed = {id(part) for top in (model.get_decoder(), model.get_output_embeddings()) for part in top.modules()}
        if names := sorted(name for name in missing if id(model.get_submodule(name.rpartition(".")[0])) in needed):
            raise ModelError(
                f"{folder}: {self._name} finds no weights for {names[0]} and {len(names) - 1} more; use pymoe.load"
            )


def _with_tower(config: Any) -> Any:
    """The config itself, or that of the vision-language model whose text part it describes. None if there is none."""
    if type(config) in _WITH_TOWER:
        return config
    kinds = (kind for kind in _WITH_TOWER.keys() if kind.sub_configs.get("text_config") is type(config))  # noqa: SIM118
    shared = "dtype", "quantization_config", "tie_word_embeddings"
    return next((_inheriting(kind(text_config=config), config, *shared) for kind in kinds), None)


def _inheriting(config: Any, original: Any, *names: str) -> Any:
    """`config`, with those settings of the `original`."""
    for name in names:
        if getattr(original, name, None) is not None:
            setattr(config, name, getattr(original, name))
    return config


def _dequantised(checkpoint: Checkpoint) -> dict[str, Any]:
    """A state dict without factors. As with transformers' own, a tensor is read only when it is indexed."""
    files = [safe_open(path, "pt") for path in weight_files(checkpoint.folder)]
    slices = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
    tensors: dict[str, Any] = {}
    for name, weight in checkpoint.stored.items():
        if weight.format.name == "F8_E4M3":
            raise ModelError(
                f"{checkpoint.folder}: {name} is FP8 without factors of its own, which only transformers' FP8 layers "
                "apply; pass quantization_config=transformers.FineGrainedFP8Config(), or use pymoe.load"
            )
        is_packed = name not in slices or slices[name].get_dtype() == "F8_E4M3" or weight.format.name == "MXFP4"
        tensors[name] = _Floats(weight) if is_packed else slices[name]
    return tensors


class _Floats:
    """A quantised matrix that reads as a float32 tensor."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weight

    def __getitem__(self, index: Any) -> torch.Tensor:
        matrices = [torch.from_numpy(self._weight.values(matrix)) for matrix in range(self._weight.count)]
        return torch.stack(matrices).reshape(self._weight.shape)[index]
