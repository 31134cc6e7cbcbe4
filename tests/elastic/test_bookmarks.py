"""A bookmark gives the state of its step exactly, or says that it cannot."""

import copy

import pytest
import torch
from torch import nn

from shoal._elastic.bookmarks import Bookmarker, Unmarkable
from shoal.torch.elastic import TorchState


class Run:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 1).half())
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1, eps=0.01)
        self.values = {"losses": [], "seen": torch.zeros(9)}
        state = TorchState(self.model, self.optimizer, values=self.values)
        self.bookmarker = Bookmarker(state._tracked_values())
        self.backward()
        self.optimizer.step()

    def backward(self):
        loss = self.model[2](self.model[:2](torch.arange(1, 9)).half()).square().mean()
        loss.backward()
        self.values["losses"].append(loss.item())
        self.values["seen"] += 1

    def state(self):
        parts = (self.model.state_dict(), self.optimizer.state_dict(), self.values)
        return copy.deepcopy(dict(zip(("model", "optimizer", "values"), parts, strict=True)))


def test_what_a_step_changes_before_its_update_is_undone():
    run = Run()
    wanted, bookmark = run.state(), run.bookmarker.mark()
    run.optimizer.param_groups[0]["lr"] *= 0.5
    run.backward()
    assert not torch.equal(run.model[1].running_mean, wanted["model"]["1.running_mean"])
    assert run.bookmarker.holds(bookmark, is_script_paused=False)
    packed = run.bookmarker.pack(bookmark)
    found = {name: packed.value(name, borrow=False) for name in wanted}
    assert found["optimizer"].pop("param_groups") == wanted["optimizer"].pop("param_groups")
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


CHANGES = {
    "an update": lambda run: run.optimizer.step(),
    "one row": lambda run: run.model[0].weight.detach()[7].zero_(),
    "a write through data": lambda run: run.model[2].weight.data.mul_(2),
    "other data": lambda run: setattr(run.model[2].bias, "data", run.model[2].bias.data + 1),
    "another buffer": lambda run: setattr(run.model[1], "running_var", torch.ones(4)),
    "another layer": lambda run: run.model.append(nn.Linear(1, 1)),
    "another group": lambda run: run.optimizer.add_param_group({"params": [torch.ones(1)]}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_to_the_weights_is_noticed(change):
    run = Run()
    bookmark = run.bookmarker.mark()
    CHANGES[change](run)
    assert not run.bookmarker.holds(bookmark, is_script_paused=True)


def test_an_update_that_is_under_way_counts_as_a_change():
    run = Run()
    bookmark, answers = run.bookmarker.mark(), []
    run.optimizer.step(lambda: answers.append(run.bookmarker.holds(bookmark, False)))
    assert answers == [False]


def test_a_module_with_state_that_is_no_tensor_has_no_bookmarks():
    class Counting(nn.Module):
        def get_extra_state(self):
            return {"calls": 1}

    with pytest.raises(Unmarkable):
        Bookmarker(TorchState(Counting())._tracked_values()).mark()
