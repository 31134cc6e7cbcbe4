"""On PYTHONPATH, makes the engines of workers and daemons take loopback for a real network."""

from shoal.runtime.engines import tuning

tuning._FAR_SECONDS = 0
