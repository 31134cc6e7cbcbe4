"""The decentralized optimizers, against one process that keeps every rank's model."""

import copy
import gc
import itertools
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import shoal.torch as bf
from support.graphs import mixing_matrix, random_graph
from support.jobs import wait_until
from support.ranks import on_ranks

AWC, ATC = bf.DistributedAdaptWithCombineOptimizer, bf.DistributedAdaptThenCombineOptimizer
Type = bf.CommunicationType


class NormalizedSGD(torch.optim.Optimizer):
    """Its step depends on all parameters together."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        parameters = [each for each in self.param_groups[0]["params"] if each.grad is not None]
        norm = sum(each.grad.square().sum() for each in parameters).sqrt()
        for each in parameters:
            each -= 0.1 * each.grad / norm


BASES = [
    lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01),
    lambda p: torch.optim.AdamW(p, 0.01),
    lambda p: torch.optim.RMSprop(p, 0.01),
    lambda p: torch.optim.NAdam(p, 0.01),
    NormalizedSGD,
]


class Net(nn.Module):
    """With a parameter beside its children, a frozen one, and a layer that is used twice."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layer, self.gain = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)
        self.double()

    def forward(self, x):
        return self.layer(self.layer(x).tanh()) * self.gain + self.frozen


def backward(model, rank, step):
    x = torch.randn(
        5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(9 * step + rank)
    )
    (loss := (model(x) - x).square().mean()).backward()
    return loss


class Simulation:
    def __init__(self, base):
        self.models = [Net(rank) for rank in range(bf.size())]
        self.optimizers = [base(model.parameters()) for model in self.models]

    def backward(self, step, zero=True):
        for rank, (model, optimizer) in enumerate(zip(self.models, self.optimizers, strict=True)):
            if zero:
                optimizer.zero_grad()
            backward(model, rank, step)

    def adapt(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def combine(self, matrix):
        for copies in zip(*(model.parameters() for model in self.models), strict=True):
            if copies[0].requires_grad:
                mixed = torch.tensordot(torch.tensor(matrix.T), torch.stack(copies).detach(), 1)
                for parameter, value in zip(copies, mixed, strict=True):
                    parameter.data.copy_(value)

    def check(self, model):
        expected = self.models[bf.rank()].state_dict()
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-11)


def begin(graph=None, is_weighted=False):
    bf.win_free()
    assert bf.set_topology(graph, is_weighted)


def train_beside_simulation(wrap, base, matrices, adapts_first=False, period=1, steps=6):
    model, simulation = Net(bf.rank()), Simulation(base)
    optimizer = wrap(base(model.parameters()), model)
    for step in range(steps):
        optimizer.zero_grad(set_to_none=step % 2)
        backward(model, bf.rank(), step)
        with torch.no_grad():
            model(torch.zeros(4).double())
        optimizer.step()
        simulation.backward(step)
        matrix = next(matrices) if step % period == period - 1 else np.eye(bf.size())
        for action in [lambda m=matrix: simulation.combine(m), simulation.adapt][
            :: 1 - 2 * adapts_first
        ]:
            action()
        simulation.check(model)
    return optimizer


@on_ranks(1, 3, "2+2")
def test_adapt_with_and_then_combine():
    size, graph = bf.size(), random_graph(4)
    begin(graph)
    machines = np.array(bf.allgather_object(bf.machine_rank()))
    ring = bf.RingGraph(bf.machine_size())
    bf.set_machine_topology(ring)
    matrices = {
        Type.neighbor_allreduce: mixing_matrix(graph),
        Type.hierarchical_neighbor_allreduce: mixing_matrix(ring)[machines][:, machines]
        / bf.local_size(),
        Type.allreduce: np.full((size, size), 1 / size),
        Type.empty: np.eye(size),
    }
    cases = [(kind, BASES[0], 1) for kind in Type]
    cases += [(Type.neighbor_allreduce, base, period) for base in BASES for period in (1, 3)]
    for (kind, base, period), factory in itertools.product(cases, (AWC, ATC)):
        optimizer = train_beside_simulation(
            lambda o, m: factory(o, m, kind, period),  # noqa: B023
            base,
            itertools.repeat(matrices[kind]),
            factory is ATC,
            period,
        )
        assert isinstance(optimizer, type(base([torch.zeros(1)])))


@on_ranks(4, "2+2")
def test_a_schedule_takes_the_place_of_weight_code():
    begin()
    shifts = [(np.eye(4) + np.roll(np.eye(4), distance, axis=1)) / 2 for distance in (1, 2)]
    rank = bf.rank()
    for factory, schedule in [
        (AWC, bf.GetDynamicOnePeerSendRecvRanks),
        (ATC, bf.GetDynamicOnePeerSendRecvRanks(bf.load_topology(), rank)),
        (AWC, itertools.cycle([([(rank + d) % 4], [(rank - d) % 4]) for d in (1, 2)])),
    ]:

        def wrap(optimizer, model, factory=factory, schedule=schedule):
            optimizer = factory(optimizer, model)
            optimizer.schedule, optimizer.enable_topo_check = schedule, True
            return optimizer

        optimizer = train_beside_simulation(wrap, BASES[1], itertools.cycle(shifts), factory is ATC)
    with pytest.raises(TypeError, match="but not for step"):
        optimizer.schedule = lambda step: None

    def by_hand(optimizer, model):
        optimizer = AWC(optimizer, model)
        optimizer.self_weight, optimizer.neighbor_weights = 0.5, {(rank - 1) % 4: 0.5}
        optimizer.send_neighbors = [(rank + 1) % 4]
        return optimizer

    train_beside_simulation(by_hand, BASES[0], itertools.repeat(shifts[0]))


@on_ranks(1, 3, "2+2")
def test_window_optimizers():
    graph = bf.StarGraph(bf.size())
    graph.remove_edges_from([(0, 2)])
    begin(graph)
    links = mixing_matrix(graph) > 0
    for factory in (
        bf.DistributedWinPutOptimizer,
        bf.DistributedPullGetOptimizer,
        bf.DistributedPushSumOptimizer,
    ):
        model, simulation, mass = Net(bf.rank()), Simulation(BASES[0]), np.ones(bf.size())
        optimizer = factory(BASES[0](model.parameters()), model)
        assert len(bf.get_current_created_window_names()) == 3 * (bf.size() > 1)
        for step in range(5):
            optimizer.zero_grad()
            bf.barrier()
            backward(model, bf.rank(), step)
            # Only a barrier after each rank's own transfers makes the result certain.
            for window in getattr(optimizer._strategy, "windows", {}).values():
                window.settle()
            bf.barrier()
            optimizer.step()
            simulation.backward(step)
            if factory is bf.DistributedPushSumOptimizer:
                moved = mass[:, None] * links / links.sum(axis=1, keepdims=True)
                mass = moved.sum(axis=0)
                simulation.combine(moved / mass)
            else:
                simulation.combine(mixing_matrix(graph))
            simulation.adapt()
            simulation.check(model)
        if bf.size() > 1:
            with pytest.raises(ValueError, match="exists already"):
                factory(BASES[0](model.parameters()), model)
        if factory is bf.DistributedWinPutOptimizer:
            optimizer.unregister_window()
        del optimizer
        gc.collect()
        assert not bf.get_current_created_window_names()


@on_ranks(2)
def test_win_put_trains_while_its_peer_does_nothing():
    begin()
    model = nn.Linear(4, 4).double()
    optimizer = bf.DistributedWinPutOptimizer(
        BASES[0](model.parameters()), model, window_prefix="a"
    )
    assert bf.get_current_created_window_names() == ["a.bias", "a.weight"]
    for step in range(30 if bf.rank() == 0 else 0):
        optimizer.zero_grad()
        backward(model, 0, step)
        optimizer.step()
    bf.barrier()
    assert bf.get_win_version("a.bias") == [{1: 0}, {0: 30}][bf.rank()]
    optimizer.unregister_window()


@on_ranks(3)
def test_a_buffer_that_is_not_written_again_soon_stops_counting():
    begin(bf.FullyConnectedGraph(3))
    for factory in (bf.DistributedWinPutOptimizer, bf.DistributedPullGetOptimizer):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, 9 * bf.rank())
        optimizer = factory(torch.optim.SGD(model.parameters(), 1), model)
        optimizer.dst_weights = optimizer.src_weights = []

        def step(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(-torch.ones(1)).backward()
            optimizer.step()
            return model.weight.item()

        if bf.rank() == 0:
            assert [step() for _ in range(4)] == pytest.approx([1, 4 / 3, 7 / 3, 10 / 3])
        bf.barrier()
        if factory is bf.DistributedPullGetOptimizer:
            optimizer.src_weights = [1]
        elif bf.rank() == 1:
            bf.win_put(model.weight, "weight", dst_weights=[0])
        bf.barrier()
        if bf.rank() == 0:
            assert step() == pytest.approx(2 / 3 * 10 / 3 + 9 / 3 + 1)
        optimizer.unregister_window()


@on_ranks(4)
def test_win_put_converges_when_ranks_run_in_turns_and_put_to_one_peer_at_a_time():
    begin()
    truth = torch.randn(16, 3, generator=torch.manual_seed(0))
    model = nn.Linear(16, 3, bias=False)
    x = torch.randn(1024, 16, generator=torch.manual_seed(1 + bf.rank()))
    y = x @ truth + 1e-4 * torch.randn(1024, 3)
    optimizer = bf.DistributedWinPutOptimizer(torch.optim.Adam(model.parameters(), 0.05), model)
    for turn in range(40 * 4):  # An epoch is a time slice.
        for step in range(8 if turn % 4 == bf.rank() else 0):
            optimizer.dst_weights = {bf.out_neighbor_ranks()[step % 2]: 1.0}
            optimizer.zero_grad()
            (model(x[step::8]) - y[step::8]).square().mean().backward()
            optimizer.step()
        bf.barrier()
    optimizer.unregister_window()
    assert (model.eval()(x) - y).square().mean() < 1.5 * 1e-4**2


@on_ranks(3)
def test_copies_go_on_as_the_original_does():
    begin()
    for factory, duplicate in itertools.product(
        (AWC, ATC), (copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)))
    ):
        model = Net(bf.rank())
        model.optimizer = factory(BASES[1](model.parameters()), model)
        model.optimizer.schedule = bf.GetDynamicOnePeerSendRecvRanks
        models = [model]
        for step in range(5):
            if step == 2:  # The schedule is at its start again.
                models.append(duplicate(model))
            for each in models:
                each.optimizer.zero_grad()
                backward(each, bf.rank(), step)
                each.optimizer.step()
        torch.testing.assert_close(models[1].state_dict(), model.state_dict(), rtol=0, atol=1e-12)
    for factory in (
        AWC,
        bf.DistributedWinPutOptimizer,
        bf.DistributedPullGetOptimizer,
        bf.DistributedPushSumOptimizer,
    ):
        model = Net(bf.rank())
        optimizer = factory(torch.optim.SGD(model.parameters(), 0), model)
        twin = pickle.loads(pickle.dumps(optimizer))  # Without its model.
        gain = twin.param_groups[0]["params"][0]
        for _ in range(20):
            twin.step()
            bf.barrier()
        gains = bf.allgather(gain.detach()[None])
        assert gains.std(0).max() < 1e-2
        assert torch.equal(model.gain, Net(bf.rank()).gain)
        bf.win_free()


@on_ranks(3)
def test_gradient_allreduce_and_accumulation():
    begin()
    for factory in (bf.DistributedGradientAllreduceOptimizer, ATC):
        model, simulation = Net(bf.rank()), Simulation(BASES[1])
        optimizer = factory(BASES[1](model.parameters()), [model], num_steps_per_communication=2)
        for step in range(4):
            backward(model, bf.rank(), step)
            simulation.backward(step, zero=step % 2 == 0)
            if step % 2 == 0:
                continue
            if factory is ATC:
                with pytest.raises(AssertionError, match="zero_grad"):
                    optimizer.zero_grad()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                backward(model, 0, 99)
            assert [str(each.message)[:19] for each in caught] == ["Unexpected behavior"] * (
                step == 1
            )
            optimizer.step()
            optimizer.zero_grad()
            for copies in zip(*(m.parameters() for m in simulation.models), strict=True):
                if factory is not ATC and copies[0].requires_grad:
                    mean = torch.stack([each.grad for each in copies]).mean(0)
                    for each in copies:
                        each.grad = mean.clone()
            simulation.adapt()
            simulation.combine(mixing_matrix(bf.load_topology()) if factory is ATC else np.eye(3))
            simulation.check(model)


@on_ranks(3)
def test_a_round_follows_a_samplers_step_however_many_micro_batches_a_rank_gets():
    begin()
    x = torch.randn(11, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    # For each step, each rank's samples.
    shares = [([0, 1, 2], [3, 4, 5], [6, 7, 8]), ([], [9], [10])]
    for factory, base in itertools.product((AWC, ATC), BASES[:2]):
        model, simulation = Net(bf.rank()), Simulation(base)
        optimizer = factory(base(model.parameters()), model)
        sampler = bf.elastic.GlobalBatchSampler(x, 9, max_micro_batch=2, shuffle=False)
        assert len(sampler) == 2 + (bf.rank() > 0)
        for step, by_rank in zip(sampler.steps(sampler, optimizer), shares, strict=True):
            optimizer.zero_grad()
            for samples, weight in step:
                (model(x[samples]).square().mean() * weight).backward()
            optimizer.step()
            for twin, samples in zip(simulation.models, by_rank, strict=True):
                twin.zero_grad()
                if samples:
                    weight = 3 * len(samples) / sum(map(len, by_rank))
                    (twin(x[samples]).square().mean() * weight).backward()
            if factory is ATC:
                simulation.adapt()
            simulation.combine(mixing_matrix(bf.load_topology()))
            if factory is AWC:
                simulation.adapt()
            simulation.check(model)


@on_ranks(2)
def test_adapt_then_combine_can_synchronize_but_not_unscale():
    begin()
    model, simulation = Net(bf.rank()), Simulation(BASES[0])
    optimizer = ATC(BASES[0](model.parameters()), model)
    backward(model, bf.rank(), 0)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(1))
    with pytest.raises(AssertionError, match="before GradScaler could unscale"):
        scaler.step(optimizer)
    optimizer.synchronize()
    simulation.backward(0)
    simulation.adapt()
    simulation.combine(np.full((2, 2), 0.5))
    simulation.check(model)
    with optimizer.skip_synchronize():
        optimizer.step()
    simulation.check(model)


@on_ranks(2)
def test_push_sum_takes_the_weights_that_it_is_given():
    begin()
    model, simulation = Net(bf.rank()), Simulation(BASES[0])
    optimizer = bf.DistributedPushSumOptimizer(BASES[0](model.parameters()), model)
    moved = np.array([[0.75, 0.25], [0.5, 0.5]])
    own, other = bf.rank(), 1 - bf.rank()
    optimizer.self_weight, optimizer.dst_weights = moved[own, own], {other: moved[own, other]}
    bf.barrier()
    backward(model, own, 0)
    for window in optimizer._strategy.windows.values():
        window.settle()
    optimizer.step()
    simulation.backward(0)
    simulation.combine(moved / moved.sum(axis=0))
    simulation.adapt()
    simulation.check(model)
    optimizer.unregister_window()


@on_ranks(2)
def test_closures_step_hooks_and_step_functions():
    begin()
    for factory, base in itertools.product((AWC, ATC), (BASES[0], torch.optim.LBFGS)):
        model, steps = Net(0), []
        optimizer = factory(base(model.parameters()), model)
        optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(1))

        def closure(optimizer=optimizer, model=model):
            optimizer.zero_grad()
            return backward(model, bf.rank(), 0)

        losses = [optimizer.step(closure).item() for _ in range(3)]
        assert losses[2] < losses[0]
        assert len(steps) == 3
        if factory is ATC:
            assert torch.equal(*bf.allgather(model.gain.detach()[None]))
    model = Net(0)
    before = model.gain.detach().clone()
    optimizer = ATC(NormalizedSGD(model.parameters()), model)
    optimizer.register_step_function(
        lambda _, parameter, gradient, group: parameter.add_(bf.rank())
    )
    backward(model, 0, 0)
    optimizer.step()
    torch.testing.assert_close(model.gain.detach(), before + 0.5)
    optimizer.zero_grad()
    model.gain.sum().backward()
    with pytest.raises(ValueError, match=r"layer\.weight had no gradient"):
        optimizer.step()


@on_ranks(2)
def test_the_exchange_overlaps_the_rest_of_the_step():
    """Rank 0 stops inside its backward pass until rank 1 has finished its whole step."""
    begin()
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 4))
    optimizer = AWC(BASES[0](model.parameters()), model)
    loss = model(torch.ones(300)).sum()
    if bf.rank() == 0:
        stepped = bf.allreduce_async(torch.zeros(1))
        loss.register_hook(lambda _: wait_until(lambda: bf.poll(stepped), "the peer") and None)
    loss.backward()
    optimizer.step()
    assert bf.wait(stepped if bf.rank() == 0 else bf.allreduce_async(torch.zeros(1))) == 0


@on_ranks(2)
def test_models_stay_ordinary_and_mistakes_are_named():
    begin()
    model = Net(bf.rank())
    with pytest.warns(PendingDeprecationWarning):
        optimizer = bf.DistributedNeighborAllreduceOptimizer(BASES[0](model.parameters()), model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.eval()):
        if bf.rank() == 0:
            backward(twin, 0, 0)
    optimizer.step()  # Nothing has counted, so nothing is waited for.
    model.train()(torch.zeros(4).double())
    optimizer.zero_grad()
    optimizer.synchronize()
    assert torch.equal(*bf.allgather(model.gain.detach()[None]))
    with pytest.warns(UserWarning, match="without optimizer.skip_synchronize"):
        optimizer.step()
    with pytest.raises(AssertionError, match="must be a CommunicationType"):
        optimizer.communication_type = "allreduce"
    with pytest.raises(ValueError, match="has the name 'gain' twice"):
        AWC(BASES[0](model.parameters()), [model, Net(0)])
    with pytest.raises(ValueError, match="lacks an optimized parameter"):
        AWC(BASES[0](model.parameters()), model.layer)
    model.tied = model.gain
    bf.allreduce_parameters(model.state_dict())
    torch.testing.assert_close(model.frozen.data, (Net(0).frozen + Net(1).frozen) / 2)
