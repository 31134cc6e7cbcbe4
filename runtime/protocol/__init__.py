"""Every message that Shoal's processes exchange, and its encoding."""
