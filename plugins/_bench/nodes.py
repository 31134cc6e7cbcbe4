"""One rank of `shoal bench nodes`: `python -m shoal._bench.nodes CALLS`."""

import json
import sys
import time

import numpy as np
import psutil

import shoal.numpy as sh


def main(calls: int) -> None:
    sh.init()
    daemon, small = psutil.Process().parent(), np.zeros(1024, np.float32)
    assert daemon
    sh.allreduce(np.zeros(1 << 20, np.float32))  # By then the daemons have loaded their engine.
    used, started = sum(daemon.cpu_times()[:2]), time.perf_counter()
    for _ in range(calls):
        sh.allreduce_(small, op=sh.Sum)
    own = np.array([sum(daemon.cpu_times()[:2]) - used, time.perf_counter() - started]) / calls
    busiest, call = sh.allreduce(own, op=sh.Max).tolist()
    if sh.rank() == 0:
        print("figures:", json.dumps({"busiest_daemon": busiest, "call": call}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
