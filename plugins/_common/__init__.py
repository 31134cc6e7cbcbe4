"""Internal: what the framework plugins share."""
