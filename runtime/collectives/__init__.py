"""Matches, orders and moves collectives between nodes."""
