"""Found only under `launch --compat`."""

from shoal._aliases import stand_in_for

stand_in_for("horovod", version="0.28.1")
