"""Elastic scripts that train until a file "stop" appears, and then check their own weights."""

# Each logs as support.training's does. A rank that finds "die RANK" dies within its next step.
_COMMON = """
import pathlib
data = np.sin(np.linspace(-1, 1, 50 * 8).reshape(50, 8) * 40)

def enter(step):
    print("enter", os.getpid(), os.getppid(), hvd.rank(), hvd.size(), hvd.local_rank(), step)

def chance():
    if (order := pathlib.Path(f"die {hvd.rank()}")).exists():
        order.unlink()
        time.sleep(0.1)  # The others are inside their collective by then.
        os.kill(os.getpid(), 9)

def log(step):
    if hvd.rank() == 0:
        with open("steps", "a") as file:
            print(step, hvd.size(), file=file)
    time.sleep(0.05)  # Much quicker steps would not each get a bookmark.

def global_batches(epochs):
    for epoch in range(epochs):
        yield from np.split(np.random.RandomState([0, epoch]).permutation(50), range(7, 50, 7))

def verify(ours, alone, may_have_torch=False):
    error = max(np.abs(np.subtract(*pair)).max() for pair in zip(ours, alone, strict=True))
    assert error < 1e-9, error
    assert may_have_torch or "torch" not in sys.modules
    print("verified", error)
"""

NUMPY = (
    _COMMON
    + """
import shoal.numpy as hvd
hvd.init()
gradient = lambda weights, batch: 2 * batch.T @ (batch @ weights - 1) / len(batch)
sampler, noise = hvd.elastic.GlobalBatchSampler(data, 7, 3), np.random.default_rng(0)
state = hvd.elastic.NumpyState(weights=np.zeros(8), sampler=sampler, noise=noise, steps=0)

@hvd.elastic.run
def train(state):
    enter(state.steps)
    while not hvd.broadcast_object(os.path.exists("stop")):
        for step in sampler.steps(sampler):
            own = sum(weight * gradient(state.weights, data[indices]) for indices, weight in step)
            state.weights += noise.normal(size=8) / 100
            chance()
            state.weights -= 0.05 * hvd.allreduce(own)
            state.steps += 1
            log(state.steps)
            state.step_done()

train(state)
alone, noise = np.zeros(8), np.random.default_rng(0)
for indices in global_batches(sampler.epoch):
    alone += noise.normal(size=8) / 100 - 0.05 * gradient(alone, data[indices])
verify([state.weights], [alone])
"""
)

JAX = (
    _COMMON
    + """
import functools, jax, jax.numpy as jnp, optax, shoal.jax as hvd
jax.config.update("jax_enable_x64", True)
hvd.init()
start = lambda seed: {"w": jax.random.normal(jax.random.key(seed), (8, 2000)), "b": jnp.zeros(2000)}

def update(optimizer, params, moments, key, batch, weight):
    key, used = jax.random.split(key)
    target = jax.random.normal(used)
    loss = lambda p: weight * jnp.mean((jnp.tanh(batch @ p["w"] + p["b"]) - target) ** 2)
    updates, moments = optimizer.update(jax.grad(loss)(params), moments, params)
    return optax.apply_updates(params, updates), moments, key

plain = optax.adam(0.001)
distributed = hvd.DistributedOptimizer(plain)
take_step = jax.jit(functools.partial(update, distributed), donate_argnums=(0, 1, 2))
census = jax.jit(lambda: (hvd.allgather(jnp.asarray(hvd.rank())), hvd.size()))
params = hvd.broadcast_parameters(start(0 if hvd.rank() == 0 else os.getpid()))
sampler = hvd.elastic.GlobalBatchSampler(data, 7)
state = hvd.elastic.JaxState(
    params=params, moments=plain.init(params), key=jax.random.key(5), sampler=sampler, steps=0,
    narrow=jnp.full(40_000, hvd.rank() + 1, jnp.bfloat16),
)

@hvd.elastic.run
def train(state):
    enter(state.steps)
    ranks, size = census()
    assert (ranks.tolist(), size) == (list(range(hvd.size())), hvd.size())
    while not hvd.broadcast_object(os.path.exists("stop")):
        for [(indices, weight)] in sampler.steps(sampler):
            chance()
            state.params, state.moments, state.key = take_step(
                state.params, state.moments, state.key, data[indices], weight
            )
            state.steps += 1
            jax.block_until_ready(state.key) if state.steps % 2 else None
            state.step_done()
            log(state.steps)

train(state)
assert state.narrow.dtype == jnp.bfloat16 and (state.narrow == 1).all()
alone = start(0), plain.init(start(0)), jax.random.key(5)
take_step = jax.jit(functools.partial(update, plain))
for indices in global_batches(sampler.epoch):
    alone = take_step(*alone, data[indices], 1.0)
verify(jax.tree.leaves((state.params, state.moments)), jax.tree.leaves(alone[:2]))
"""
)

KERAS = (
    _COMMON
    + """
os.environ["KERAS_X64_MODE"] = "explicit_x64"
import keras, shoal.keras as hvd
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
hvd.init()

def build(optimizer, seed):
    keras.utils.set_random_seed(seed)
    layers = [keras.Input((8,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(4)]
    (model := keras.Sequential(layers)).compile(optimizer, "mse")
    return model

model = build(hvd.DistributedOptimizer(keras.optimizers.Adam()), hvd.rank())
dataset = hvd.elastic.GlobalBatchDataset((data, np.ones((50, 4))), 7)
state = hvd.elastic.KerasState(model, epoch=0, batch=0)

class Watch(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs):
        chance()

    def on_train_batch_end(self, batch, logs):
        float(logs["loss"])
        log(8 * state.epoch + batch + 1)

    def on_epoch_end(self, epoch, logs):
        self.model.stop_training = hvd.broadcast_object(os.path.exists("stop"))

callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    Watch(),
    hvd.elastic.CommitStateCallback(state),
    hvd.elastic.UpdateBatchStateCallback(state),
    hvd.elastic.UpdateEpochStateCallback(state),
]

@hvd.elastic.run
def train(state):
    enter(8 * state.epoch + state.batch)
    model.fit(dataset, initial_epoch=state.epoch, epochs=10**6, callbacks=callbacks, verbose=0)

train(state)
alone = build(keras.optimizers.Adam(), 0)
for indices in global_batches(state.epoch):
    alone.train_on_batch(data[indices], np.ones((len(indices), 4)))
values = lambda each: [variable.numpy() for variable in each.weights + each.optimizer.variables]
verify(values(model), values(alone), keras.backend.backend() == "torch")
"""
)
