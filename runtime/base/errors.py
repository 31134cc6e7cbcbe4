"""The errors that users meet. The plugins export them."""


class HorovodInternalError(RuntimeError):
    """A collective failed. Horovod scripts catch this name."""


class PeerLost(HorovodInternalError):
    """A rank or daemon died or left. Every pending and later collective fails the same way."""


class MismatchError(HorovodInternalError, ValueError):
    """The ranks described one request differently. All of them raise, and the job stays usable."""


class NotInitializedError(HorovodInternalError, ValueError):
    """This process is not in a job: it has not called `init()`, or is a forked child."""


class UnsupportedOpError(HorovodInternalError, ValueError):
    """The collective, or the dtype, has no such reduction. Nothing was submitted."""


class StateError(RuntimeError):
    """The training state cannot be kept or loaded. Trying again would not help."""


class HostsUpdatedInterrupt(RuntimeError):
    """Raised on all ranks together, after a commit, so that `elastic.run` can resize the job."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the job's workers are about to change")
        self.skip_sync = skip_sync
