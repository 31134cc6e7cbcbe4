"""Facts about the machine and the job, which all other folders may use."""
