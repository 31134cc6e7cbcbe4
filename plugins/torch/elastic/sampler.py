"""Under Horovod's module name."""

from shoal.torch.elastic._samplers import ElasticSampler

__all__ = ["ElasticSampler"]
