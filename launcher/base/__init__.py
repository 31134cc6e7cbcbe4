"""Reads values and text files as people type them."""
