"""Internal: the coordinator, the per-node daemon and the worker's client."""
