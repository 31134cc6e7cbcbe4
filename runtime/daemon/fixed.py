"""The daemon of a job whose size is fixed. It obeys the coordinator."""

from collections.abc import Coroutine
from typing import Any

from shoal.runtime._core import AbortCause
from shoal.runtime.base.machine import allow_descriptors, free_port
from shoal.runtime.daemon.environment import (
    interface_variables,
    torchrun_variables,
    worker_environment,
)
from shoal.runtime.daemon.launched import LaunchedDaemon
from shoal.runtime.daemon.services import Event
from shoal.runtime.protocol import control
from shoal.runtime.protocol.control import Bootstrap
from shoal.runtime.protocol.inspection import Fault, Inspect
from shoal.runtime.transport.channel import DaemonChannel


class FixedDaemon(LaunchedDaemon):
    def __init__(self, bootstrap: Bootstrap) -> None:
        super().__init__(bootstrap)
        self._channel = DaemonChannel[control.Order](
            control.Order,
            bootstrap.node,
            lambda _, seconds: self._node.note_silence("the launcher", seconds),
        )

    def _duties(self) -> list[Coroutine[Any, Any, None]]:
        return [self._serve()]

    async def _serve(self) -> None:
        assert self._bootstrap.credentials
        await self._channel.connect(self._bootstrap.credentials)
        self._channel.send(await self._node.register())
        while not isinstance(order := await self._channel.receive(), control.Finish):
            await self._obey(order)

    async def _obey(self, order: control.Order) -> None:
        match order:
            case control.Prepare():
                self._workers.clear_away(for_a_restart=True)
                self._channel.send(control.Ready(await self._node.prepare(order), free_port()))
            case control.Start():
                self._start_workers(order)
            case control.Generation():
                self._node.form(order, self._bootstrap.node)
            case control.Refusal():
                self._node.reply(order.rank, order)
            case Inspect():
                self._answer_inspection(order, self._channel.send)
            case control.Stop(number):
                self._stop_workers(number)

    def _start_workers(self, start: control.Start) -> None:
        bootstrap, node = self._bootstrap, self._node
        ranks = start.table.nodes[bootstrap.node]
        allow_descriptors(len(ranks), bootstrap.nodes)
        node.start(start.table, start.addresses)
        unless_set = interface_variables(node.address)
        always = torchrun_variables(
            (start.addresses[0], start.master_port),
            start.run_id,
            start.restarts,
            self._settings.max_restarts or 0,
        )
        for rank in ranks:
            environment = worker_environment(
                self._program, bootstrap.host, node, start.table.position(rank), unless_set, always
            )
            self._workers.start(rank, self._program.command, environment)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, control.RegisterWorker | control.Stalled):
            self._channel.send(event)
        super()._on_event(event)

    def _on_own_failure(self, error: BaseException) -> None:
        """Or the workers that are about to be stopped would get the blame."""
        self._channel.send(control.Fatal(f"{self._bootstrap.host}: its daemon failed: {error}"))

    def _on_worker_exit(self, rank: int, status: int, last_words: bytes) -> None:
        culprit = self._node.abort(AbortCause.RANK_DIED if status else AbortCause.RANK_LEFT, rank)
        if status and culprit in (None, rank) and not self._workers.is_stopping:
            reason = f"rank {rank} {control.describe_exit(status)[1]}"
            self._channel.send(Fault(self._bootstrap.host, reason))
        self._channel.send(control.Exited(rank, status, last_words, culprit))
