"""Carries messages, or reports that it cannot."""
