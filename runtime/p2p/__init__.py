"""Forwards messages from rank to rank, and serves remote requests for windows and tables."""
