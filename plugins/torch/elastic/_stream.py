"""The elastic stream, with a DataLoader."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, Dataset

from shoal._data import stream
from shoal.torch.elastic._stepping import TorchStepper


class GlobalBatchStream(stream.GlobalBatchStream):
    """As GlobalBatchSampler, for shards that are read in order, and need no length."""

    _stepper = TorchStepper

    def loader(
        self, transform: Callable[[Any], Any] | None = None, **options: Any
    ) -> DataLoader[Any]:
        """A DataLoader with these options, whose workers `transform` and collate the samples."""
        return DataLoader(_Transformed(transform), batch_sampler=self, **options)


class _Transformed(Dataset[Any]):
    """Its indices are the samples themselves, as the shards gave them."""

    def __init__(self, transform: Callable[[Any], Any] | None) -> None:
        self._transform = transform

    def __getitem__(self, sample: Any) -> Any:
        return sample if self._transform is None else self._transform(sample)
