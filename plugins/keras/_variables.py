"""Makes the variables that Keras would make only at the first step."""

from typing import Any


def is_built(model: Any) -> bool:
    return bool(model.built and model.weights)


def built(optimizer: Any, model: Any) -> Any:
    """A rank that has never stepped needs the moments too, to receive the others'."""
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    return optimizer
