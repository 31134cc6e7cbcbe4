"""Internal: commits, recovers and resumes training state, for any framework."""
