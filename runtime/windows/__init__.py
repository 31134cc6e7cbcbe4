"""The memory of one-sided windows, and the daemon's service for ranks on other nodes."""
