"""A GPU and an NCCL for a torch that has neither. Shoal runs on them unchanged.

`install()` stands in for `torch.cuda`, for tensors on "cuda" and for libnccl. It does not model
the caching allocator, autocast or speed, and it lets an operation mix host and GPU tensors.
"""

from devices.simulated import cuda, nccl, tensors


def install(gpus=4):
    cuda.install(gpus)
    tensors.install()
    nccl.install()
