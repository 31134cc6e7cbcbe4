"""Found only under `launch --compat`."""

from shoal._aliases import stand_in_for

stand_in_for("bluefog", version="0.3.0")
