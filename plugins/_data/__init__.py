"""Deals samples to whichever ranks are present, for any framework."""
