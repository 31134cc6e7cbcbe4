"""GPUs, their streams, and copies to the host. Nothing else in Shoal calls `torch.cuda`."""
