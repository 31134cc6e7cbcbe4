"""Training in JAX that goes on while workers and machines come and go."""

from shoal._elastic.api import *  # noqa: F403
from shoal.jax._state import JaxState as JaxState
