"""The families that can be converted: a module each, which lists its `FAMILIES`."""

import pkgutil
from importlib import import_module

from pymoe.convert.family import Family
from pymoe.convert.settings import Settings
from pymoe.errors import ModelError


def family_of(settings: Settings) -> Family:
    """The family of the class that config.json names."""
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    families = {name: family for module in modules for family in module.FAMILIES for name in family.classes}
    name = str(next(iter(settings.entries("architectures")), None))
    if name not in families:
        raise ModelError(f"{settings.path}: cannot convert the architecture {name}; known are {', '.join(families)}")
    return families[name]
