"""A base for the public classes, so that an assignment takes effect or is refused."""


class Sealed:
    """Of the public attributes, only a property that has a setter can be assigned, and a method can be replaced.

    Otherwise `model.temperature = 0` or `session.schedule = 1` would be accepted, and change nothing.
    """

    def __setattr__(self, name: str, value: object) -> None:
        kind = type(self)
        member = getattr(kind, name, None)
        if name.startswith("_") or callable(member) or getattr(member, "fset", None):
            return super().__setattr__(name, value)
        settable = [each for each in dir(kind) if getattr(getattr(kind, each), "fset", None)]
        can = f"only {' and '.join(settable)} can" if settable else "no attribute can"
        raise AttributeError(f"{kind.__name__}.{name} cannot be assigned; {can}")
