"""The one list of test models. A family joins by its folder, and a draft head by its name in `draft_heads.HEADS`."""

from draft_heads import HEADS, with_head
from golden_models import ALL_CASES, model_path

#: These reference models have a draft head as they are, so no copy of them needs one.
_BORN_WITH_HEADS = ["glm4moe", "qwen35moe"]
_MARK = "+head"

EVERY_MODEL = ALL_CASES + [case + _MARK for case in HEADS if case not in _BORN_WITH_HEADS]


def has_head(name):
    return name.endswith(_MARK) or name in _BORN_WITH_HEADS


def model_files(name, folder):
    """The model's path, and its draft head's if that has a file of its own. Either may be written into `folder`."""
    return with_head(name.removesuffix(_MARK), folder) if name.endswith(_MARK) else (model_path(name), None)
