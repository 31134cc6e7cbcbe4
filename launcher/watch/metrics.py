"""The latest survey of a job, for Prometheus."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shoal.launcher.watch.survey import Survey

_OF_RANKS = {
    "steps_per_second": ("steps_per_second", "Optimizer steps"),
    "cpu": ("cpu_cores", "Processor time per second"),
    "waiting": ("waiting_ratio", "The share of the time in calls that wait for other ranks"),
    "memory_bytes": ("memory_bytes", "Resident memory"),
}


class Metrics(Collector):
    def __init__(self, address: str, port: int) -> None:
        self.survey = Survey(0, [], [], None, [])
        self._events: Counter[str] = Counter()
        registry = CollectorRegistry()
        registry.register(self)
        try:
            start_http_server(port, address, registry)
        except OSError as error:
            raise ValueError(
                f"cannot serve metrics on {address}:{port}: {error.strerror}"
            ) from None

    def count(self, event: str) -> None:
        self._events[event] += 1

    def collect(self) -> Iterator[Metric]:
        survey = self.survey
        yield GaugeMetricFamily(
            "shoal_ranks", "Ranks in the job", sum(len(n.ranks) for n in survey.nodes)
        )
        yield GaugeMetricFamily(
            "shoal_nodes", "Nodes that have ranks", sum(bool(n.ranks) for n in survey.nodes)
        )
        yield CounterMetricFamily(
            "shoal_generations", "Generations formed", self._events["generation"]
        )
        yield CounterMetricFamily(
            "shoal_faults", "Workers, nodes and connections lost", self._events["fault"]
        )
        if saved := survey.snapshot:
            yield GaugeMetricFamily("shoal_snapshot_step", "The newest snapshot's", saved.step or 0)
            yield GaugeMetricFamily("shoal_snapshot_age_seconds", "Since it was written", saved.age)
        for field, (name, meaning) in _OF_RANKS.items():
            family = GaugeMetricFamily(f"shoal_rank_{name}", meaning, labels=["rank", "host"])
            for rank in survey.ranks:
                family.add_metric([str(rank.rank), rank.host], getattr(rank, field))
            yield family
