"""The worker's side of a job."""
