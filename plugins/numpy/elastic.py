"""Training on NumPy arrays that goes on while workers and machines come and go."""

from shoal._elastic.api import *  # noqa: F403
from shoal.numpy._state import NumpyState as NumpyState
