"""Training state that outlives workers: in the daemon's memory, on other nodes, and in storage."""
