"""A model on the servers, and its twin in one process."""

import itertools

import torch
from torch import nn
from torch.testing import assert_close

from shoal.torch import ps

IDS = torch.tensor([-(2**63), -7, 0, 2**63 - 1, *range(10**12, 10**12 + 36)])
_names = itertools.count()


class Twins:
    """A batch is indices into IDS."""

    def __init__(self, make, make_sparse=None, width=700):
        self.table = ps.Embedding(3, f"twin {next(_names)}", dtype=torch.float64)
        with torch.no_grad():
            first = self.table(IDS)
        self.model, self.alone = (
            nn.Sequential(embedding, self._head(width))
            for embedding in (self.table, nn.Embedding.from_pretrained(first, False, sparse=True))
        )
        self.inner = make(self.model.parameters())
        self._plain = [
            (make_sparse or make)(self.alone[0].parameters()),
            make(self.alone[1].parameters()),
        ]

    @staticmethod
    def _head(width):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Flatten(), nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 1)
        ).double()

    @staticmethod
    def batches(step, ranks):
        return torch.randint(len(IDS), (ranks, 5, 2), generator=torch.Generator().manual_seed(step))

    def step(self, optimizer, batch):
        optimizer.zero_grad()
        (self.model(IDS[batch]) - 1).square().mean().backward()
        optimizer.step()

    def step_alone(self, batch):
        self.alone.zero_grad()
        (self.alone(batch) - 1).square().mean().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            for optimizer in self._plain:
                optimizer.step()

    def check(self):
        assert_close(self.table(IDS), self.alone[0].weight, rtol=0, atol=1e-10)
        assert_close(self.model[1].state_dict(), self.alone[1].state_dict(), rtol=0, atol=1e-10)
