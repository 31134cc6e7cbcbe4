"""The backend that Keras has been set to."""

import importlib

import keras

from shoal.keras._base import Backend

_MODULES = {"jax": "_jax", "tensorflow": "_tensorflow", "torch": "_torch"}

if keras.backend.backend() not in _MODULES:
    raise ImportError(
        f"shoal.keras cannot train on Keras's {keras.backend.backend()} backend; set KERAS_BACKEND "
        "to jax, torch or tensorflow"
    )
backend: Backend = importlib.import_module(
    f"shoal.keras.{_MODULES[keras.backend.backend()]}"
).backend
