"""Trains a small net on handwritten digits with Keras, and goes on if workers die.

KERAS_BACKEND=jax launch -np 4 --min-np 2 python examples/keras_digits.py
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import shoal.keras as hvd

hvd.init()
images, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(images / 16, labels, random_state=0)

model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
)
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
dataset = hvd.elastic.GlobalBatchDataset((x, y), batch_size=64)


@hvd.elastic.run
def train(state: hvd.elastic.KerasState) -> None:
    callbacks = [
        hvd.callbacks.MetricAverageCallback(),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.CommitStateCallback(state),
    ]
    verbose = 2 if hvd.rank() == 0 else 0
    model.fit(dataset, initial_epoch=state.epoch, epochs=10, callbacks=callbacks, verbose=verbose)


train(hvd.elastic.KerasState(model, epoch=0, batch=0))
if hvd.rank() == 0:
    print(f"test accuracy {model.evaluate(test_x, test_y, verbose=0)[1]:.3f}")
