"""Training in Keras that goes on while workers and machines come and go."""

from shoal._elastic.api import *  # noqa: F403
from shoal.keras._elastic_callbacks import CommitStateCallback as CommitStateCallback
from shoal.keras._elastic_callbacks import UpdateBatchStateCallback as UpdateBatchStateCallback
from shoal.keras._elastic_callbacks import UpdateEpochStateCallback as UpdateEpochStateCallback
from shoal.keras._epochs import GlobalBatchDataset as GlobalBatchDataset
from shoal.keras._state import KerasState as KerasState
