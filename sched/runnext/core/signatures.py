"""The run-time side of `signatures.pyi`, which has the overloads that type checkers read."""

submit = asubmit = map = gather = None


def like(model, /):
    """A decorator that gives a method the type of `model`, and returns the method unchanged."""
    return lambda method: method
