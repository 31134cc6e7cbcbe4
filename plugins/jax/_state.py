"""`JaxState`."""

import functools
from typing import Any

import jax

from shoal._elastic.group import Group
from shoal._elastic.in_place import InPlaceValues, is_kept_in_place
from shoal._elastic.values import STRUCTURE, Declared, Values, Watch
from shoal.jax import _trees
from shoal.jax._trees import Held
from shoal.numpy._state import NumpyState


class _TreeWatch:
    """JAX's arrays never change, so a bookmark only has to hold on to them."""

    def __init__(self, owner: object, name: str, held: dict[str, Held]) -> None:
        self._owner, self._name, self._held = owner, name, held

    def mark(self) -> Held:
        tree, held = getattr(self._owner, self._name), self._held.get(self._name)
        return held if held and held.is_of(tree) else Held(tree)

    def is_at(self, mark: Held, is_script_paused: bool) -> bool:
        return mark.is_whole

    def capture_at(self, mark: Held) -> object:
        return _trees.capture(mark.tree())

    def undo(self, mark: Held) -> bool:
        setattr(self._owner, self._name, mark.tree())
        return True

    def close(self) -> None:
        pass


class _TreeValues(InPlaceValues):
    are_written_in_place = False

    def __init__(
        self, owner: object, declared: Declared, group: Group, held: dict[str, Held]
    ) -> None:
        super().__init__(owner, declared, group)
        self._held = held

    @functools.cached_property
    def trees(self) -> list[str]:
        """Those that held JAX's arrays when this was first asked."""
        return list(filter(self._is_tree, self.names))

    def watchable(self) -> dict[str, object]:
        return dict.fromkeys(name for name in self.trees if name not in self._declared.per_rank)

    def watch(self, name: str) -> Watch:
        return _TreeWatch(self.owner, name, self._held)

    def _is_tree(self, name: str) -> bool:
        value = getattr(self.owner, name)
        return not is_kept_in_place(value) and _trees.has_arrays(value)

    def _capture(self, name: str) -> object:
        is_tree = self._is_tree(name)
        return _trees.capture(getattr(self.owner, name)) if is_tree else super()._capture(name)

    def _load(self, name: str, captured: Any, is_sync: bool) -> None:
        if isinstance(captured, dict) and STRUCTURE in captured:
            setattr(self.owner, name, _trees.rebuild(captured, getattr(self.owner, name)))
        else:
            super()._load(name, captured, is_sync)


class JaxState(NumpyState):
    """As NumpyState, and any keyword may be a pytree of JAX's arrays.

    In an elastic job, `step_done` waits for those arrays, and raises if a fault has cut their
    computation short.
    """

    def __init__(self, **kwargs: Any) -> None:
        # Each tree as it was at the end of the last step.
        self._held: dict[str, Held] = {}
        super().__init__(**kwargs)

    def _tracked_values(self) -> Values:
        return self._tree_values()

    def _tree_values(self) -> _TreeValues:
        return _TreeValues(self, self._declared, self._journal.group, self._held)

    def _note_step(self, is_needed: bool = False) -> None:
        if self._journal.group.is_elastic():
            # No other rank and no commit could give these back.
            own = self._declared.per_rank | self._declared.decentralized
            trees = self._tree_values().trees
            held = {name: Held(getattr(self, name), copies=name in own) for name in trees}
            self._held.clear()
            self._held.update(held)
        super()._note_step(is_needed)

    def _note_interruption(self, wanted_rollback: str) -> None:
        """Resuming reads the values, so none may be the result of a step that has failed."""
        for name in self._tree_values().trees:
            tree, held = getattr(self, name), self._held.get(name)
            if not all(map(_trees.is_intact, jax.tree.leaves(tree))):
                setattr(self, name, held.tree() if held and held.is_whole else _mended(tree))
        super()._note_interruption(wanted_rollback)

    def _note_end(self) -> None:
        super()._note_end()
        self._held.clear()


def _mended(tree: object) -> object:
    """It has no bookmark then, so a commit or another rank's values will replace it."""
    return jax.tree.map(lambda x: x if _trees.is_intact(x) else _trees.blank_like(x), tree)
