"""Trains a small net on handwritten digits with JAX, and goes on if workers die.

launch -np 4 --min-np 2 python examples/jax_digits.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import shoal.jax as hvd

EPOCHS = 10

hvd.init()
images, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(images / 16, labels, random_state=0)
optimizer = hvd.DistributedOptimizer(optax.adam(0.01))


def predict(params: Any, batch: Any) -> Any:
    return jax.nn.relu(batch @ params["hidden"]) @ params["output"]


def take_step(params: Any, moments: Any, batch: Any, targets: Any, weight: float) -> Any:
    def loss(params: Any) -> Any:
        logits = predict(params, batch)
        return weight * optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    updates, moments = optimizer.update(jax.grad(loss)(params), moments, params)
    return optax.apply_updates(params, updates), moments


def train(state: hvd.elastic.JaxState) -> None:
    while sampler.epoch < EPOCHS:
        for [(indices, weight)] in sampler.steps(sampler):
            batch = x[indices], y[indices], weight
            state.params, state.moments = jitted_step(state.params, state.moments, *batch)
            state.step_done()


first, second = jax.random.split(jax.random.key(0))
params = {
    "hidden": jax.random.normal(first, (64, 128)) / 8,
    "output": jax.random.normal(second, (128, 10)) / 11,
}
jitted_step, sampler = jax.jit(take_step), hvd.elastic.GlobalBatchSampler(x, batch_size=64)
state = hvd.elastic.JaxState(params=params, moments=optimizer.init(params), sampler=sampler)
hvd.elastic.run(train)(state)
if hvd.rank() == 0:
    print(f"test accuracy {jnp.mean(predict(state.params, test_x).argmax(1) == test_y):.3f}")
