from types import ModuleType


def attach(module: ModuleType) -> None:
    pass
