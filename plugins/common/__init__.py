"""What needs no framework, under the module paths that BlueFog uses."""
