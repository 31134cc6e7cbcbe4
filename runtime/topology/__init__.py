"""Who sends to whom in decentralized training."""
