"""Internal: the command line, and what it shows."""
