"""Checks the snapshot of `jax` or `keras` beside it. With a further argument, it wrote that."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import shoal.jax as hvd


def tree(value):
    params = {"w": jnp.full((2, 3), value, jnp.bfloat16), "b": jnp.full(2, value, jnp.uint32)}
    return params, optax.adam(0.1).init(params["w"]), jax.random.key(value), jnp.asarray(value / 2)


def jax_state(value):
    state = hvd.elastic.JaxState(tree=tree(value), later=tree(value) if value else None)
    return state, lambda: [jax.tree.map(repr, each) for each in (state.tree, state.later)]


def keras_state(value):
    import keras

    from shoal.keras.elastic import KerasState

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, dtype="bfloat16")])
    state = KerasState(model, keras.optimizers.Adam(), epoch=value)
    variables = [*model.variables, *state.optimizer.variables]
    for number, each in enumerate(variables):
        each.assign(np.full(each.shape, value * number))
    return state, lambda: [state.epoch, *(each.numpy().tolist() for each in variables)]


hvd.init()
make = jax_state if sys.argv[1] == "jax" else keras_state
state, read = make(7 if sys.argv[2:] else 0)
hvd.elastic.run(lambda _: None)(state)
assert read() == make(7)[1](), read()
