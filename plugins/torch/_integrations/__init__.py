"""Adapters for the frameworks that own the training loop. `shoal._attach` says when each loads."""
