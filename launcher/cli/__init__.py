"""Turns a command line into a job or a report."""
