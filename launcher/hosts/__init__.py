"""Finds hosts, and starts a daemon on each."""
