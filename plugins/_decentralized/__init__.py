"""Internal: decentralized operations, for any framework."""
