"""An elastic training script that checks its own result."""

import os
import re
import signal

from support.jobs import wait_until

# Trains until a file "stop" appears, and then checks itself against one undisturbed process. HOOK
# runs between backward and step. `Training.command` defines the names in capitals.
TRAINER = """
import torch
from torch.utils.data import DataLoader
import shoal.torch as hvd
from shoal.torch import elastic

def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, WIDTH).double()
    return model, torch.optim.Adam(model.parameters(), lr=0.001)

hvd.init()
data = torch.linspace(-1, 1, 50 * 8).double().view(50, 8).sin()
model, optimizer = build()
layer = model
if KIND in ("DistributedOptimizer", "ShardedOptimizer"):
    reducer = optimizer = getattr(hvd, KIND)(optimizer, model.named_parameters())
elif KIND in ("DDP", "hooked DDP"):
    torch.distributed.init_process_group("shoal")
    reducer = model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
    if KIND == "hooked DDP":
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        def report_and_reduce(group, bucket):
            print(f"hook of rank {hvd.rank()} has a group of {group.size()}")
            return allreduce_hook(group, bucket)

        model.register_comm_hook(torch.distributed.group.WORLD, report_and_reduce)
else:
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("shoal")
    reducer = fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
sampler = elastic.GlobalBatchSampler(data, 7, max_micro_batch=3)
state = elastic.TorchState(model, optimizer, sampler=sampler, steps=0, **EXTRA())

@elastic.run
def train(state):
    print("enter", os.getpid(), os.getppid(), hvd.rank(), hvd.size(), hvd.local_rank(), state.steps)
    if hvd.size() > 1:
        hvd.add_process_set([0])  # It raises if the last generation's is still there.
    loader, first = DataLoader(data, batch_sampler=sampler, num_workers=LOADERS), state.steps
    while True:
        for step in sampler.steps(loader, reducer):
            for batch, weight in step:
                ((model(batch) - 1).square().mean() * weight).backward()
            HOOK(state)
            optimizer.step()
            optimizer.zero_grad()
            state.steps += 1
            if hvd.rank() == 0:
                with open("steps", "a") as log:
                    print(state.steps, hvd.size(), file=log)
            time.sleep(0.01)
            state.step_done()
        if hvd.broadcast_object(os.path.exists("stop")):
            return

train(state)
alone, adam = build()
for epoch in range(sampler.epoch):
    for batch in data[np.random.RandomState([0, epoch]).permutation(50)].split(7):
        adam.zero_grad()
        (alone(batch) - 1).square().mean().backward()
        adam.step()
kept = getattr(optimizer, "consolidate_state_dict", optimizer.state_dict)()["state"][0]
assert state.steps == 8 * sampler.epoch == kept["step"]
weight = layer.weight.full_tensor() if KIND == "FSDP" else layer.weight
assert torch.allclose(weight, alone.weight, rtol=0, atol=1e-10)
print("verified")
"""


class Training:
    """Writes the trainer's script, and follows its steps."""

    def __init__(self, jobs):
        self._jobs = jobs
        self.folder = jobs.folder
        (self.folder / "steps").touch()

    def command(self, hook="pass", width=4, loaders=0, extra="", kind="DistributedOptimizer"):
        options = f"WIDTH, LOADERS, EXTRA = {width}, {loaders}, lambda: dict({extra})\n"
        options += f"KIND = {kind!r}\n"
        return ["python", self._jobs.script(f"{options}def HOOK(state):\n    {hook}\n{TRAINER}")]

    def launch(self, flags, env=None, **options):
        words = flags.split() if isinstance(flags, str) else flags
        return self._jobs.start(
            "launch", "--preload=torch", *words, *self.command(**options), env=env
        )

    def steps(self):
        lines = (self.folder / "steps").read_text().split("\n")[:-1]
        return [tuple(map(int, line.split())) for line in lines]

    def wait_for_steps(self, job, size, count=3):
        """Until that many further steps in a row have had this size."""
        start = len(self.steps())

        def have_come():
            assert job.process.poll() is None, job.stderr
            return [each for _, each in self.steps()[start:][-count:]] == [size] * count

        wait_until(have_come, lambda: f"steps on {size} ranks\n{job.stderr}", 90)

    def wait_for_file(self, job, name):
        wait_until((self.folder / name).exists, lambda: f"the file {name}\n{job.stderr}")

    def repeated_steps(self):
        return len(self.steps()) - len({number for number, _ in self.steps()})

    @staticmethod
    def entries(*jobs):
        """Each call of the training function: pid, daemon, rank, size, local rank and step."""
        lines = re.findall(r"enter ([\d ]+)\n", "".join(job.stdout for job in jobs))
        return [tuple(map(int, line.split())) for line in lines]

    def member(self, job, rank):
        """The process ids of the latest worker with this rank, and of its daemon."""
        return [entry[:2] for entry in self.entries(job) if entry[2] == rank][-1]

    def kill(self, job, rank, number=signal.SIGKILL):
        os.kill(pid := self.member(job, rank)[0], number)
        return pid

    def finish(self, *jobs, size):
        (self.folder / "stop").touch()
        assert sum(job.succeed().stdout.count("verified") for job in jobs) == size
