"""A Horovod script for Keras, which checks itself against one process. Run it on 3 ranks."""

import sys

import horovod.keras
import horovod.tensorflow.keras as hvd
import keras
import numpy as np
import pytest
from horovod.tensorflow.keras.callbacks import MetricAverageCallback

hvd.init()
rank = hvd.rank()
x = np.random.default_rng(0).normal(size=(48, 5)).astype("float32")
y = np.sin(x.sum(1, keepdims=True))
ids = np.arange(48) % 7


def densely(gradient):
    is_slices = type(gradient).__name__ == "IndexedSlices"
    return sys.modules["tensorflow"].convert_to_tensor(gradient) if is_slices else gradient


def build(optimizer, seed=0, dtype=None, **options):
    keras.utils.set_random_seed(seed)
    inputs = keras.Input((5,)), keras.Input((), dtype="int32")
    hidden = keras.layers.Dense(6, "tanh", dtype=dtype)(inputs[0])
    hidden += keras.layers.Embedding(7, 6, dtype=dtype)(inputs[1])
    model = keras.Model(inputs, keras.layers.Dense(1, dtype="float32")(hidden))
    if optimizer is not None and "apply" not in vars(optimizer):
        # TensorFlow would give one process an embedding's gradient in slices, and clip those.
        stock = optimizer.apply
        optimizer.apply = lambda grads, *rest: stock(list(map(densely, grads)), *rest)
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, part=slice(rank, None, 3), batch_size=4, **options):
    options = {"epochs": 2, "shuffle": False, "verbose": 0} | options
    return model.fit((x[part], ids[part]), y[part], batch_size, **options).history


def fit_alone(model, batch_size=12, **options):
    return fit(model, slice(None), batch_size, **options)


def assert_same(ours, theirs, tolerance=1e-5):
    for first, second in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(first, second, atol=tolerance, rtol=0)


def check_training_and_saving():
    adam = lambda: keras.optimizers.Adam(0.01, global_clipnorm=0.5)  # noqa: E731
    ours, alone = build(hvd.DistributedOptimizer(adam()), seed=rank), build(adam())
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), MetricAverageCallback()]
    losses = fit(ours, callbacks=callbacks)["loss"]
    assert losses == pytest.approx(fit_alone(alone)["loss"], abs=1e-5)
    assert_same(ours, alone)
    ours.save(path := f"model {rank}.keras")
    assert type(keras.models.load_model(path).optimizer) is type(alone.optimizer)
    fit(loaded := hvd.load_model(path))
    fit_alone(alone)
    assert_same(loaded, alone)


def check_accumulation_and_local_layers():
    options = {"backward_passes_per_step": 2, "gradient_predivide_factor": 2.0}
    ours = build(hvd.DistributedOptimizer(keras.optimizers.SGD(0.05), **options))
    fit(ours, batch_size=2)
    fit_alone(alone := build(keras.optimizers.SGD(0.1)))
    assert_same(ours, alone)

    ours = build(None)
    sgd = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(0.3), local_layers=ours.layers[-1])
    ours.compile(sgd, "mse")
    fit(ours, batch_size=16, epochs=1)
    fit_alone(alone := build(keras.optimizers.SGD(0.3)), batch_size=48, epochs=1)
    fit(own := build(keras.optimizers.SGD(0.1)), batch_size=16, epochs=1)
    alone.layers[-1].set_weights(own.layers[-1].get_weights())
    assert_same(ours, alone)


def check_the_rate():
    rates = []

    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            rates.append(float(self.model.optimizer.learning_rate.numpy()))

    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.12, warmup_epochs=1),
        hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=1),
        Note(),
    ]
    ours = build(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=0.5)))
    assert fit(ours, epochs=3, callbacks=callbacks)["lr"] == pytest.approx([0.12, 0.1, 0.05])
    assert rates == pytest.approx([0.06, 0.08, 0.1, 0.12] + [0.1] * 4 + [0.05] * 4)
    # With the correction, the rate multiplies the whole velocity.
    alone = build(keras.optimizers.SGD(1.0))
    speeds = [0] * len(alone.weights)
    for step, rate in enumerate(rates):
        part, before = slice(step % 4 * 12, step % 4 * 12 + 12), alone.get_weights()
        alone.train_on_batch((x[part], ids[part]), y[part])
        speeds = [
            0.5 * s + b - a for s, b, a in zip(speeds, before, alone.get_weights(), strict=True)
        ]
        alone.set_weights([b - rate * s for b, s in zip(before, speeds, strict=True)])
    assert_same(ours, alone, 1e-4)


def check_that_an_overflow_on_one_rank_skips_the_step_on_all():
    keras.config.set_dtype_policy("mixed_float16")
    ours = build(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01), compression=None))
    keras.config.set_dtype_policy("float32")
    before = ours.get_weights()
    ours.train_on_batch((x[:4], ids[:4]), y[:4] * (1e30 if rank == 1 else 0.01))
    assert all(map(np.array_equal, before, ours.get_weights()))
    assert float(ours.optimizer.dynamic_scale.numpy()) == 2**14
    fit(ours)
    assert not np.array_equal(before[0], kernel := ours.get_weights()[0])
    assert np.array_equal(kernel, hvd.broadcast(kernel, 0))


def check_a_resumed_epoch():
    seen = []
    ours = build(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), compression="float16"))
    state = hvd.elastic.KerasState(ours, epoch=0, batch=3)
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
    predict = lambda epoch, logs: ours.predict((x, ids), 8, verbose=0)  # noqa: E731
    other = keras.callbacks.LambdaCallback(on_epoch_begin=predict)
    fit(ours, callbacks=[hvd.elastic.UpdateBatchStateCallback(state), note, other])
    assert seen == [3, 0, 1, 2, 3]
    fit(alone := build(keras.optimizers.SGD(0.1)), slice(36, None), 12, epochs=1)
    fit_alone(alone, epochs=1)
    assert_same(ours, alone, 1e-3)


def check_plain_values_and_errors():
    assert horovod.keras.DistributedOptimizer is hvd.DistributedOptimizer
    assert hvd.allreduce(float(rank)) == 1
    assert hvd.allgather(keras.ops.full((rank,), rank)).tolist() == [1, 2, 2]
    assert hvd.reducescatter(np.arange(3.0), op=hvd.Sum).tolist() == [3 * rank]
    model = keras.Sequential([keras.layers.Dense(1 + (rank == 2))])
    with pytest.raises(ValueError, match="must be built"):
        hvd.elastic.KerasState(model)
    with pytest.raises(ValueError, match="op must be Average or Sum"):
        hvd.DistributedOptimizer("sgd", op=hvd.Max)
    model.compile(hvd.DistributedOptimizer("sgd"), "mse")
    with pytest.raises(Exception, match=r"float32\[5, 1\] where rank 2 has .* float32\[5, 2\]"):
        float(model.train_on_batch(x, y))


check_training_and_saving()
check_accumulation_and_local_layers()
check_the_rate()
check_that_an_overflow_on_one_rank_skips_the_step_on_all()
check_a_resumed_epoch()
check_plain_values_and_errors()
assert ("torch" in sys.modules) == (keras.backend.backend() == "torch")
print("verified")
