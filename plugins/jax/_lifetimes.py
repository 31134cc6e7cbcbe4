"""Keeps what JAX has compiled or queued in one generation from running in the next."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from shoal._collectives import session
from shoal.jax import _internals

P = ParamSpec("P")
R = TypeVar("R")

# Facts about the job that are constants in some compiled program, each with its value there.
_compiled_in: dict[Callable[[], Any], list[object]] = {}


def watched(fact: Callable[[], R]) -> Callable[[], R]:
    """Once the result has been called in a trace, a change of the fact has JAX trace again."""

    @functools.wraps(fact)
    def read() -> R:
        value = fact()
        if _internals.is_tracing() and value not in (seen := _compiled_in.setdefault(fact, [])):
            seen.append(value)
        return value

    return read


def _drop_stale_programs() -> None:
    if any(values != [fact()] for fact, values in _compiled_in.items()):
        _compiled_in.clear()
        jax.clear_caches()


def _finish_queued_programs() -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Their results carry the error.
        jax.effects_barrier()
    _internals.forget_tokens()


def _report_a_failed_program() -> None:
    """A script that never used the result would otherwise end without a word."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError as error:
        if not hasattr(sys, "last_value"):
            print(f"shoal: a jitted function has failed: {error}", file=sys.stderr)


session.before_shutdown.append(_report_a_failed_program)
session.before_barrier.append(jax.effects_barrier)
session.before_leaving.append(_finish_queued_programs)
session.after_rendezvous.append(_drop_stale_programs)
