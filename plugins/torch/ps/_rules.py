"""Turns an optimizer's settings into the rule that the servers apply."""

from typing import Any

from torch import optim

from shoal.runtime.protocol.tables import Method, Rule

_METHODS = {
    optim.SGD: Method.SGD,
    optim.Adagrad: Method.ADAGRAD,
    optim.Adam: Method.ADAM,
    optim.AdamW: Method.ADAM,
    optim.SparseAdam: Method.SPARSE_ADAM,
}


def rule_for(
    optimizer: optim.Optimizer, group: dict[str, Any], step: float, is_sparse: bool
) -> Rule:
    """Raises ValueError for what the servers cannot do. A sparse table's Adam is SparseAdam."""
    kind = type(getattr(optimizer, "_wrapped", optimizer))
    if kind not in _METHODS or group.get("amsgrad"):
        name = f"{kind.__name__}{' with amsgrad' if group.get('amsgrad') else ''}"
        raise ValueError(
            f"the servers have SGD, Adagrad, Adam, AdamW and SparseAdam, but not {name}"
        )
    method = _METHODS[kind]
    if method == Method.SGD:
        own = (group["momentum"], group["dampening"], 0, group["nesterov"])
    elif method == Method.ADAGRAD:
        own = (group["lr_decay"], group["initial_accumulator_value"], group["eps"], False)
    else:
        method = Method.SPARSE_ADAM if is_sparse else method
        is_decoupled = group.get("decoupled_weight_decay", kind is optim.AdamW)
        own = (group["betas"][0], group["betas"][1], group["eps"], is_decoupled)
    rate, decay = float(group["lr"]), float(group.get("weight_decay", 0))
    first, second, epsilon = map(float, own[:3])
    return Rule(
        method, rate, step, decay, first, second, epsilon, bool(own[3]), bool(group["maximize"])
    )
