"""Turns the flags into hosts with slots, and those into the kind of job that was asked for."""

import argparse
import dataclasses
import functools
import os
import shutil
from collections.abc import Callable

from shoal.launcher.base import values
from shoal.launcher.cli.options import elastic_flags
from shoal.launcher.hosts import lists, slurm
from shoal.launcher.hosts.lists import Host
from shoal.launcher.hosts.starters import SshOptions, Starter, starters_for, through_slurm
from shoal.launcher.jobs.elastic import ElasticJob, HostSpec
from shoal.launcher.jobs.fixed import FixedJob
from shoal.launcher.jobs.hosting import HostingJob
from shoal.launcher.jobs.job import Job
from shoal.launcher.jobs.joined import JoinedJob, Ticket
from shoal.launcher.jobs.spec import JobSpec
from shoal.runtime import _core
from shoal.runtime.base.ranks import MAX_RANKS, RankTable
from shoal.runtime.base.settings import Settings
from shoal.runtime.membership.events import Limits
from shoal.runtime.transport.sockets import Keys

MakeJob = Callable[[JobSpec], Job]


class Placement:
    """Raises ValueError for what the user got wrong."""

    def __init__(self, arguments: argparse.Namespace, settings: Settings) -> None:
        self._arguments = arguments
        self._settings = settings
        is_open = arguments.host_discovery_script or arguments.join or arguments.meeting
        self.may_resize = bool(is_open or arguments.min_np or arguments.max_np)
        self.is_elastic = self.may_resize or bool(settings.state_dir)
        self.may_coordinate = (
            arguments.meeting.may_host if arguments.meeting else not arguments.join
        )
        patience = settings.elastic_timeout if self.is_elastic else 0
        self.ssh = SshOptions(
            arguments.ssh_port, arguments.ssh_identity_file, settings.start_timeout, patience
        )
        self._ranks, self._per_host = arguments.num_proc, arguments.slots_per_host
        if isinstance(self._ranks, values.PerHost):
            self._ranks, self._per_host = None, self._ranks
        if arguments.hostfile is not None:
            listed = lists.read_hostfile(arguments.hostfile)
        else:
            listed = [] if arguments.hosts is None else lists.parse_host_list(arguments.hosts)
        with_slots = arguments.num_proc is None
        is_placed = listed or is_open or arguments.is_torchrun
        self._allocated = [] if is_placed else slurm.allocated_hosts(os.environ, with_slots)
        self._uses_srun = bool(self._allocated) and slurm.needs_srun(os.environ, self._allocated)
        if isinstance(arguments.num_proc, values.PerGpu):
            self._give_each_gpu_a_slot()
        self._is_implicit = not (listed or self._allocated)
        if self._is_implicit and not (arguments.num_proc or self.is_elastic):
            raise ValueError("give the number of ranks with -np, or the hosts with -H")
        self._hosts = [
            dataclasses.replace(host, slots=self._per_host) if host.slots is None else host
            for host in listed or self._allocated or [Host("localhost")]
        ]

    def is_first_node_here(self) -> bool:
        if self._arguments.host_discovery_script:
            return False
        first = next(host for host in self._hosts if host.slots != 0)
        return not self._starters([first])[0].is_remote

    def fixed_hosts(self, ranks: int | None = None) -> list[tuple[Host, int]]:
        placed = lists.place_ranks(self._hosts, ranks or self._ranks)
        for host, count in placed:
            if count > (limit := _core.MAX_LOCAL_RANKS):
                raise ValueError(f"{host.name} would get {count}, but holds at most {limit} ranks")
        if (total := sum(count for _, count in placed)) > MAX_RANKS:
            raise ValueError(
                f"the hosts have {total} slots, but a job has at most {MAX_RANKS} ranks"
            )
        return placed

    def job(self) -> tuple[MakeJob, int]:
        """With the number of ranks that it starts with."""
        if keys := elastic_flags.shared_keys(self._arguments):
            return self._joined(keys)
        if self.is_elastic:
            return self._elastic()
        placed = self.fixed_hosts()
        table = RankTable.filling([count for _, count in placed])
        starters = self._checked_starters(placed)
        return functools.partial(FixedJob, starters=starters, table=table), table.size

    def _elastic(self) -> tuple[MakeJob, int]:
        arguments, script = self._arguments, self._arguments.host_discovery_script
        maximum = target = arguments.max_np
        if script:
            placed, is_one_machine = [], self._settings.is_on_loopback
            start, minimum = elastic_flags.sizes(self._ranks, arguments)
        else:
            is_unsized = self._is_implicit and not self._per_host
            wanted = elastic_flags.sizes(self._ranks, arguments)[0] if is_unsized else None
            total = sum(count for _, count in self.fixed_hosts(wanted))
            start, minimum = elastic_flags.sizes(
                self._ranks or min(total, maximum or total), arguments
            )
            if self._is_implicit:
                placed, target = [(self._hosts[0], _core.MAX_LOCAL_RANKS)], start
            else:
                stated = sum(host.slots or 0 for host in self._hosts)
                placed = self.fixed_hosts(max(total, stated))
                # --state-dir alone does not change the job's size.
                target = target if arguments.min_np or maximum else start
            is_one_machine = not any(each.is_remote for each in self._checked_starters(placed))
        needs_lease = bool(self._settings.state_dir) and not is_one_machine
        limits = Limits(
            *(minimum, start, maximum, target, arguments.reset_limit),
            is_open=bool(script),
            is_one_machine=is_one_machine,
            needs_lease=needs_lease,
        )
        cooldown = elastic_flags.cooldown(arguments)
        spec = HostSpec(placed, script, self._per_host or 1, cooldown, self._starters)
        return functools.partial(ElasticJob, limits=limits, hosts=spec), start

    def _joined(self, keys: tuple[Keys, Keys]) -> tuple[MakeJob, int]:
        ((_, slots),), meeting = self.fixed_hosts(), self._arguments.meeting
        if not meeting:
            host, port = lists.parse_endpoint(self._arguments.join, elastic_flags.DEFAULT_PORT)
            return functools.partial(JoinedJob, ticket=Ticket(host, port, keys, slots)), slots
        ticket = Ticket(meeting.host, meeting.port, keys, slots, meeting.node_rank or 0)
        size = slots * meeting.limits.most_nodes
        if not meeting.may_host:
            return functools.partial(JoinedJob, ticket=ticket), size
        how = {"must_host": meeting.must_host, "has_secret": bool(self._arguments.key_file)}
        return functools.partial(HostingJob, ticket=ticket, limits=meeting.limits, **how), size

    @functools.cached_property
    def _gpus(self) -> slurm.Gpus:
        return slurm.allocated_gpus(os.environ, self._settings.start_timeout)

    def _give_each_gpu_a_slot(self) -> None:
        # Under Slurm the launcher may see one task's GPUs, or none.
        if self._uses_srun and any(self._gpus.counts.values()):
            counts = self._gpus.counts
            self._allocated = [Host(each.name, counts.get(each.name)) for each in self._allocated]
        elif not self._per_host:
            raise ValueError("-np gpu: no CUDA GPU is visible; give a number, or 'cpu'")

    def _starters(self, chosen: list[Host]) -> list[Starter]:
        if self._uses_srun:
            return [through_slurm(host.name, self._gpus.to_ask_for(host.name)) for host in chosen]
        return starters_for(chosen, self.ssh)

    def _checked_starters(self, placed: list[tuple[Host, int]]) -> list[Starter]:
        starters = self._starters([host for host, _ in placed])
        for starter in starters:
            if not shutil.which(starter.command[0]):
                raise ValueError(
                    f"{starter.host} needs {starter.command[0]}, which is not installed"
                )
        return starters
