"""The flags of `launch`, and the configuration files that stand for them."""
