"""What sentence-transformers' files say of an embedding model, as GGUF metadata."""

import re
from pathlib import Path

from pymoe.checkpoints.names import Keys
from pymoe.checkpoints.settings import Settings, read_json
from pymoe.errors import InputError, ModelError
from pymoe.files import text

#: By GGUF's `pooling_type`.
POOLINGS = {1: "mean", 2: "cls", 3: "last"}
_MODES = {"mean_tokens": 1, "mean": 1, "cls_token": 2, "cls": 2, "lasttoken": 3}
#: The files that are read, as a pattern.
POOLING_FILE = r"(modules|sentence_bert_config|config_sentence_transformers|[0-9]+_Pooling/config)\.json"


def pooling_keys(folder: Path) -> Keys:
    """Without the architecture's prefix. Empty for a checkpoint that is not theirs."""
    if not (path := folder / "modules.json").exists():
        return {}
    try:
        modules = {str(each["type"]).rpartition(".")[2]: str(each["path"]) for each in text.read_json(path)}
    except (InputError, TypeError, KeyError) as error:
        raise ModelError(f"{path} is not a list of modules: {error}") from None
    if "Pooling" not in modules:
        return {}
    for name in sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise ModelError(f"{path} has a module {name:.40}; pymoe runs only Transformer, Pooling and Normalize")
    if not re.fullmatch(r"[\w-]+", modules["Pooling"]):
        raise ModelError(f"{path} puts its Pooling outside the checkpoint's folder")
    pooling, encoder, model = (
        Settings(read_json(folder / name, required="Pooling" in name), folder / name)
        for name in (
            f"{modules['Pooling']}/config.json",
            "sentence_bert_config.json",
            "config_sentence_transformers.json",
        )
    )
    modes = [name.removeprefix("pooling_mode_") for name, on in pooling.values.items() if "_mode_" in name and on]
    modes = modes or [str(pooling.values.get("pooling_mode"))]
    if len(modes) > 1 or modes[0] not in _MODES:
        raise ModelError(f"{pooling.path} pools by {' and '.join(modes):.80}; expected one of mean, cls and lasttoken")
    pooling.expect(include_prompt=True)
    prompt = model.section("prompts").text(model.text("default_prompt_name", default=""), default="")
    keys: Keys = {"pooling_type": _MODES[modes[0]], "pooling.text_length": encoder.count("max_seq_length", default=0)}
    keys |= {"pooling.prompt": prompt, "pooling.lowercase": encoder.flag("do_lower_case", False)}
    return {key: value for key, value in keys.items() if value}
