"""Lets the core serve the usual call of a blocking collective, with no Python in between."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

from shoal._collectives import session
from shoal.runtime import _core

F = TypeVar("F", bound=Callable[..., Any])


class _Description(NamedTuple):
    general: Callable[..., Any]
    kind: _core.Kind
    # Takes the input, and for a reducescatter the extents too. An allreduce without it is in place.
    make_output: Callable[..., Tensor] | None
    tensor_type: type
    # Where `queue` and `is_express` are looked up at each call.
    session: dict[str, Any]
    # Of all parameters, in order; so many of them may be given by position.
    defaults: dict[str, object]
    positional: int


def with_shortcut(
    kind: _core.Kind, make_output: Callable[..., Tensor] | None = None
) -> Callable[[F], F]:
    """For a function of `shoal.torch` that takes the tensor first, and by default averages."""

    def decorate(general: F) -> F:
        parameters = inspect.signature(general).parameters.values()
        defaults = {each.name: each.default for each in parameters}
        positional = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
        shortcut = _core.Shortcut(
            _Description(general, kind, make_output, Tensor, vars(session), defaults, positional)
        )
        functools.update_wrapper(shortcut, general)
        # Where pickle finds it.
        vars(shortcut).update(__module__="shoal.torch", __qualname__=general.__name__)
        return cast(F, shortcut)

    return decorate
