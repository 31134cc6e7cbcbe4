"""Streaming DiLoCo. docs/regions.md describes it."""
