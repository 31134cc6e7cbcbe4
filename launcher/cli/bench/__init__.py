"""`shoal bench`: measures Shoal beside its peers."""
