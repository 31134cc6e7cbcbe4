"""Under Horovod's module name."""

from shoal.torch._compression import Compression, Compressor

__all__ = ["Compression", "Compressor"]
