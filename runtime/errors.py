"""The errors that collectives raise. The plugins export them."""


class HorovodInternalError(RuntimeError):
    """A collective failed. Horovod scripts catch this name."""


class PeerLost(HorovodInternalError):
    """A rank or daemon died or left. Every pending and later collective fails the same way."""


class MismatchError(HorovodInternalError, ValueError):
    """The ranks described one request differently. All of them raise, and the job stays usable."""


class NotInitializedError(HorovodInternalError, ValueError):
    """This process is not in a job: it has not called `init()`, or is a forked child."""
