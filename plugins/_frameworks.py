"""Says how to get a framework that a plugin needs."""

import importlib


def require(plugin: str, package: str, advice: str = "") -> None:
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"shoal.{plugin} needs {error.name}, which is not installed. Install Shoal with its "
            f"extra [{plugin}]{advice}",
            name=error.name,
        ) from None
