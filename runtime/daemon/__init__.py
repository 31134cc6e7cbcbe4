"""The per-node daemon. It starts and watches the workers and owns the shared memory."""
