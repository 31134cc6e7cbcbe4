"""Checks what the optimizers' factories are given, and finds the parameters' names."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.torch._optimizers import description

Models = nn.Module | Iterable[nn.Module]


def require_plain(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer) or not getattr(optimizer, "_is_as_plain", True):
        raise ValueError("optimizer must be a torch optimizer that is not distributed yet")


def members_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def parameters_of(optimizer: Optimizer) -> Iterator[tuple[Tensor, str]]:
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            yield parameter, f"allreduce.noname.{number}.{index}"


def names_of(
    optimizer: Optimizer, named: Iterable[tuple[str, Tensor]] | None
) -> tuple[list[nn.Module], dict[Tensor, str]]:
    """And the model, if it can be found."""
    require_plain(optimizer)
    defaults = dict(parameters_of(optimizer))
    models = description.find_models(named, defaults)
    return models, defaults if named is None else names_from(optimizer, named, "named_parameters")


def names_from(
    optimizer: Optimizer, named: Iterable[tuple[str, Tensor]], what: str
) -> dict[Tensor, str]:
    require_plain(optimizer)
    by_name: dict[str, Tensor] = {}
    for pair in named:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ValueError(f"{what} must yield (name, parameter) tuples")
        if pair[0] in by_name:
            raise ValueError(f"{what} has the name {pair[0]!r} twice")
        by_name[pair[0]] = pair[1]
    names = {parameter: name for name, parameter in by_name.items()}
    for parameter, _ in parameters_of(optimizer):
        if parameter not in names:
            raise ValueError(
                f"{what} lacks an optimized parameter of shape {tuple(parameter.shape)}"
            )
    return names


def read_models(optimizer: Optimizer, model: Models) -> tuple[list[nn.Module], dict[Tensor, str]]:
    is_list = isinstance(model, Iterable) and not isinstance(model, nn.Module)
    models: list[Any] = list(cast(Iterable[Any], model)) if is_list else [model]
    if not all(isinstance(each, nn.Module) for each in models):
        raise ValueError("model must be a torch.nn.Module, or a list of them")
    named = (pair for each in models for pair in each.named_parameters())
    return models, names_from(optimizer, named, "the model")


def checked_passes(passes: int, what: str) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"{what} must be a whole number above zero, not {passes}")
    return passes
