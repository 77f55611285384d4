"""The public surface as data: names, signatures, flags and routes. Run it to print the installed version's."""

import argparse
import dataclasses
import inspect
import json
from importlib import import_module

import pymoe
from pymoe.cli.main import COMMANDS


def parameters(function):
    """Name, kind and default of each."""
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed]


def members(kind):
    """The public attributes of a class, with the parameters of those that are methods."""
    found = {name: getattr(kind, name) for name in vars(kind) if not name.startswith("_")}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    built = {"__init__": parameters(kind)} if fields else {}
    methods = {name: parameters(value) if inspect.isfunction(value) else None for name, value in found.items()}
    return dict.fromkeys(fields) | methods | built


def names(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        found[name] = parameters(value) if inspect.isfunction(value) else None
        if inspect.isclass(value):
            found |= {f"{name}.{member}": listed for member, listed in members(value).items()}
    return found


def flags(command):
    """Each spelling, and whether it takes a value."""
    parser = argparse.ArgumentParser()
    import_module(f"pymoe.cli.{command}").add_arguments(parser)
    return {flag: action.nargs != 0 for action in parser._actions for flag in action.option_strings}


if __name__ == "__main__":
    modules = {module.__name__: names(module) for module in (pymoe, pymoe.ops, pymoe.offload)}
    parts = modules | {f"pymoe {command}": flags(command) for command in COMMANDS}
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(part)}" for name, part in parts.items()) + "\n}")
