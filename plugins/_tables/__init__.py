"""A worker's side of the parameter tables, for any framework."""
