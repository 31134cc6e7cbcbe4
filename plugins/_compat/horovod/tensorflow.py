"""Only there for `horovod.tensorflow.keras`."""

__path__: list[str] = []


def __getattr__(name: str) -> object:
    raise AttributeError(
        f"Shoal has no horovod.tensorflow.{name}; it offers TensorFlow only through "
        "horovod.tensorflow.keras"
    )
