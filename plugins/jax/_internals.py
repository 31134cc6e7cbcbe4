"""All that Shoal uses of JAX's private interfaces."""

from typing import Any

from jax._src import core, dispatch, effects

TOKEN = core.abstract_token


def declare_ordered(effect_type: type) -> None:
    """JAX then threads a token through such operations, within a program and on to the next."""
    for allowed in (
        effects.ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
    ):
        allowed.add_type(effect_type)


def keep_token_in_place(effect: object) -> None:
    """Before each call, JAX would make a mesh and put the token on it, though it is there already.

    That takes longer than an allreduce of a megabyte.
    """
    stock = dispatch.RuntimeTokenSet.get_token_input

    def get_token_input(tokens: Any, wanted: object, devices: Any) -> Any:
        token = tokens.current_tokens.get(wanted) if wanted is effect else None
        is_there = token is not None and token._buf.sharding.device_set == set(devices)
        return token if is_there else stock(tokens, wanted, devices)

    dispatch.RuntimeTokenSet.get_token_input = get_token_input


def forget_tokens() -> None:
    """The token of a program that has failed would fail every later one."""
    dispatch.runtime_tokens.clear()


def is_tracing() -> bool:
    return not core.trace_state_clean()
