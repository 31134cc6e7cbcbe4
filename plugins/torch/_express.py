"""Small alltoalls and reducescatters through the express lane, with as little Python as can be.

Each returns None if it has not been started, which is then so on every rank.
"""

import torch
from torch import Tensor

from shoal._collectives import session
from shoal._collectives.ops import Average, Sum
from shoal.runtime._core import EXPRESS_BYTES, is_plain_and_real

_NO_OP = -1


def alltoall(tensor: Tensor, name: str | None) -> Tensor | None:
    if not _fits(tensor):
        return None
    result = torch.empty_like(tensor)
    return result if session.queue.deal_at_once(tensor, result, _NO_OP, name) else None


def reducescatter(tensor: Tensor, op: int, name: str | None) -> Tensor | None:
    if not (_fits(tensor) and op in (Average, Sum) and (shape := tensor.shape)):
        return None
    result = tensor.new_empty(shape[0] // session.express_size, *shape[1:])
    return result if session.queue.deal_at_once(tensor, result, op, name) else None


def _fits(tensor: Tensor) -> bool:
    is_direct = session.express_size and type(tensor) is Tensor and is_plain_and_real(tensor)
    return bool(is_direct and tensor.nbytes <= EXPRESS_BYTES and not tensor.is_neg())
