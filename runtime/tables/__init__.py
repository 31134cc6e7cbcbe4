"""Parameter tables, which the daemons hold."""
