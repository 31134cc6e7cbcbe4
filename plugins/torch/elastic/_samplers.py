"""The elastic samplers, as a DataLoader takes them."""

from torch.utils.data import Sampler

from shoal._data import samplers
from shoal.torch.elastic._stepping import TorchStepper


class ElasticSampler(samplers.ElasticSampler, Sampler[int]):
    """Horovod's: each rank gets an equal part of the samples that are not recorded yet."""


class GlobalBatchSampler(samplers.GlobalBatchSampler, Sampler[list[int]]):
    """Give it to a DataLoader as `batch_sampler`, and train through `steps`."""

    _stepper = TorchStepper
