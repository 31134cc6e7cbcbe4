"""A bookmark gives the state of its step exactly, or says that it cannot."""

import copy

import pytest
import torch
from torch import nn

from shoal._elastic.bookmarks import Bookmarker, LastStep, Unmarkable
from shoal._elastic.resume import Position
from shoal.torch.elastic import TorchState, _watches


@pytest.fixture
def large(monkeypatch):
    """No state is small enough to be copied whole."""
    monkeypatch.setattr(_watches, "COPIED_BYTES", 0)


class Run:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 1).half())
        self.model.register_buffer("passes", torch.zeros(()), persistent=False)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1, eps=0.01)
        values = {"losses": [], "seen": torch.zeros(9)}
        self.state = TorchState(self.model, self.optimizer, values=values)
        self.bookmarker = Bookmarker(self.state._tracked_values())
        self.backward()
        self.optimizer.step()

    def mark(self):
        return self.bookmarker.mark(Position(1, 1, 1))

    def backward(self):
        loss = self.model[2](self.model[:2](torch.arange(1, 9)).half()).square().mean()
        loss.backward()
        self.model.passes += 1
        self.state.values["losses"].append(loss.item())
        self.state.values["seen"] += 1

    def copy(self):
        optimizer, model = self.optimizer.state_dict(), self.model
        tensors = [model.state_dict(), model.passes, optimizer["state"], self.state.values]
        rest = [model[1].momentum, model[1].training, model[0].weight.requires_grad]
        return copy.deepcopy((tensors, [optimizer["param_groups"], *rest]))

    def rewind(self, bookmark):
        self.bookmarker.rewind(bookmark)

    def commit_and_load(self, bookmark):
        self.state._tracked_values().install(
            self.bookmarker.pack(bookmark), ["model", "optimizer", "values"]
        )


either_way = pytest.mark.parametrize("go_back", [Run.rewind, Run.commit_and_load])


def assert_same(found, wanted):
    assert found[1] == wanted[1]
    torch.testing.assert_close(found[0], wanted[0], rtol=0, atol=0)


@either_way
def test_what_a_step_changes_before_its_update_is_undone(large, go_back):
    run = Run()
    wanted, bookmark = run.copy(), run.mark()
    run.optimizer.param_groups[0]["lr"] *= 0.5
    run.model[1].momentum /= 2
    run.backward()
    run.model[1].eval()
    run.optimizer.add_param_group({"params": [torch.ones(1)]})
    run.model[0].requires_grad_(False)
    assert not torch.equal(run.model[1].running_mean, wanted[0][0]["1.running_mean"])
    assert run.bookmarker.holds(bookmark, is_script_paused=False)
    go_back(run, bookmark)
    assert_same(run.copy(), wanted)


@either_way
def test_a_small_state_can_undo_a_whole_update_again_and_again(go_back):
    run = Run()
    wanted, bookmark = run.copy(), run.mark()
    for _ in range(2):
        run.backward()
        run.optimizer.step()
        assert run.bookmarker.holds(bookmark, is_script_paused=True)
        go_back(run, bookmark)
        assert_same(run.copy(), wanted)


@pytest.mark.parametrize("copied_bytes", [0, _watches.COPIED_BYTES])
def test_a_second_fault_before_the_next_step_finds_the_same_step(monkeypatch, copied_bytes):
    monkeypatch.setattr(_watches, "COPIED_BYTES", copied_bytes)
    run, last, position = Run(), LastStep(), Position(1, 1, 1)
    wanted, values = run.copy(), run.state._tracked_values()
    last.begin(values, "")
    last.mark(position)
    for _ in range(2):
        run.backward()
        assert last.prove() == position
        assert last.rewind(values) == position
        assert_same(run.copy(), wanted)


SLIGHT_CHANGES = {
    "only gradients": lambda model: model[2](torch.ones(4).half()).sum().backward(),
    "a weight": lambda model: model[2].bias.data.add_(1),
    "an attribute": lambda model: setattr(model[1], "momentum", 0.5),
    "a frozen layer": lambda model: model[0].requires_grad_(False),
    "a loose buffer": lambda model: model.passes.add_(1),
}


@pytest.mark.parametrize("change", SLIGHT_CHANGES)
def test_any_one_change_to_a_module_is_undone(change):
    run = Run()
    wanted, bookmark = run.copy(), run.mark()
    SLIGHT_CHANGES[change](run.model)
    run.rewind(bookmark)
    assert_same(run.copy(), wanted)
    assert all(each.grad is None for each in run.model.parameters())


@either_way
def test_a_loose_buffer_that_each_step_replaces_goes_back_to_the_last(go_back):
    run = Run()
    for _ in range(3):
        wanted, bookmark = run.copy(), run.mark()
        run.model.passes = run.model.passes + 1
    go_back(run, bookmark)
    assert_same(run.copy(), wanted)


CHANGES = {
    "an update": lambda run: run.optimizer.step(),
    "one row": lambda run: run.model[0].weight.detach()[7].zero_(),
    "a write through data": lambda run: run.model[2].weight.data.mul_(2),
    "other data": lambda run: setattr(run.model[2].bias, "data", run.model[2].bias.data + 1),
    "another buffer": lambda run: setattr(run.model[1], "running_var", torch.ones(4)),
    "another layer": lambda run: run.model.append(nn.Linear(1, 1)),
    "one group fewer": lambda run: run.optimizer.param_groups.pop(),
    "half an update": lambda run: run.optimizer.state[run.model[0].weight]["exp_avg"].mul_(0.9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_to_the_weights_is_noticed(large, change):
    run = Run()
    bookmark = run.mark()
    CHANGES[change](run)
    assert not run.bookmarker.holds(bookmark, is_script_paused=True)


def test_an_update_that_is_under_way_counts_as_a_change(large):
    run = Run()
    bookmark, answers = run.mark(), []
    run.optimizer.step(lambda: answers.append(run.bookmarker.holds(bookmark, False)))
    assert answers == [False]


def test_a_module_with_state_that_is_no_tensor_has_no_bookmarks():
    class Counting(nn.Module):
        def get_extra_state(self):
            return {"calls": 1}

    with pytest.raises(Unmarkable):
        Bookmarker(TorchState(Counting())._tracked_values()).mark(Position(1, 1, 1))
