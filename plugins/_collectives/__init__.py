"""Internal: this process's place in the job, and collectives for any framework."""
