"""Holds what outlives a worker: commits, snapshots, and the memory of windows and tables."""
