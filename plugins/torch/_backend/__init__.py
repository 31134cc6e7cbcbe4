"""The `shoal` backend of torch.distributed."""
