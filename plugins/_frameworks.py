"""Says how to get a framework that a plugin needs."""

import importlib.util


def require(plugin: str, *packages: str) -> None:
    for name in packages:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(
                f"shoal.{plugin} needs {name}, which is not installed. Install Shoal with its "
                f"extra [{plugin}]",
                name=name,
            )
