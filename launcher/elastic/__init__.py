"""Jobs whose workers and hosts come and go."""
