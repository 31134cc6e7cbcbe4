"""Starts a daemon under a supervisor, which cleans up if the daemon itself is killed."""

import os
import signal
import sys

from shoal.runtime.daemon import descendants


def keep(daemon: int) -> int:
    # The launcher learns of the daemon's end from these pipes, so only the daemon may hold them.
    os.close(0)
    os.close(1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: os.kill(daemon, received))
    status = os.waitstatus_to_exitcode(os.waitpid(daemon, 0)[1])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    descendants.end_all()
    return 128 - status if status < 0 else status


def main() -> int:
    if "--attached" in sys.argv:
        from shoal.runtime.daemon.attached import serve_attached

        return serve_attached()
    # Slurm may send these to every process. Unlike ignoring, a handler is not inherited.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    descendants.adopt_orphans()
    if daemon := os.fork():
        return keep(daemon)
    return serve()


def serve() -> int:
    # Imported after the fork, so that the supervisor stays small.
    from shoal.runtime.daemon.elastic import ElasticDaemon
    from shoal.runtime.daemon.fixed import FixedDaemon
    from shoal.runtime.daemon.standard_input import run_daemon
    from shoal.runtime.protocol.control import Bootstrap

    async def run(bootstrap: Bootstrap) -> None:
        await (FixedDaemon if bootstrap.capacity is None else ElasticDaemon)(bootstrap).run()

    descendants.adopt_orphans()
    return run_daemon(run)


if __name__ == "__main__":
    status = main()
    # A thread may be stuck in an engine, and an orderly exit would wait for it or crash.
    sys.stderr.flush()
    os._exit(status)
