"""Starts a daemon under a keeper, which cleans up if the daemon itself is killed."""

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
    descendants.adopt_orphans()
    if daemon := os.fork():
        return keep(daemon)
    # Imported after the fork, so that the keeper stays small.
    from shoal.runtime.daemon.daemon import serve

    return serve()


if __name__ == "__main__":
    status = main()
    # A thread may be stuck in an engine, and an orderly exit would wait for it or crash.
    sys.stderr.flush()
    os._exit(status)
