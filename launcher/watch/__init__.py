"""Seeing inside a job: its status, metrics, event log and report."""
