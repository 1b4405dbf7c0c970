"""The cross-entropy of other libraries, and as a torch user would write it for shards.

A library is imported only when its loss is first called.
"""

import functools
import os
from collections.abc import Callable, Sequence

import torch
from case import Contenders, Work
from torch import Tensor

from families import if_installed

JAX = "JAX with optax"
TENSORFLOW = "TensorFlow"


def liger_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return Liger's loss, which writes the gradient over the logits during this call."""
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, labels)


def _make_jax_step(logits: Tensor, labels: Tensor) -> Work:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    import jax
    import optax

    @jax.jit
    @jax.value_and_grad
    def loss_and_gradient(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    operands = [jax.dlpack.from_dlpack(tensor) for tensor in (logits, labels.int())]

    def step() -> list[Tensor]:
        results = jax.block_until_ready(loss_and_gradient(*operands))
        return [torch.from_dlpack(result) for result in results]

    return step


def _make_tensorflow_step(logits: Tensor, labels: Tensor) -> Work:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow as tf

    @tf.function
    def loss_and_gradient(logits: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return loss, tape.gradient(loss, logits)

    dlpack = tf.experimental.dlpack
    operands = [dlpack.from_dlpack(torch.to_dlpack(tensor)) for tensor in (logits, labels)]

    def step() -> list[Tensor]:
        with tf.device("CPU"):
            results = loss_and_gradient(*operands)
        return [torch.from_dlpack(dlpack.to_dlpack(result)) for result in results]

    return step


def _made_on_first_call(make_step: Callable[[], Work]) -> Work:
    """Return work that calls ``make_step`` when it first runs, where the harness sees a failure."""
    cached_make_step = functools.cache(make_step)

    def work() -> object:
        step = cached_make_step()
        return step()

    return work


def make_framework_steps(logits: Tensor, labels: Tensor) -> Contenders:
    """Return forward plus backward in JAX and TensorFlow, which share the memory of ``logits``."""
    if not logits.is_cpu:
        return dict.fromkeys((JAX, TENSORFLOW), "it is measured on the CPU only")
    jax_step = _made_on_first_call(lambda: _make_jax_step(logits, labels))
    tensorflow_step = _made_on_first_call(lambda: _make_tensorflow_step(logits, labels))
    return {
        JAX: if_installed(jax_step, "jax", "optax"),
        TENSORFLOW: if_installed(tensorflow_step, "tensorflow"),
    }


def summarize_class_shard(shard: Tensor, labels: Tensor, first_class: int) -> Tensor:
    """Return the two numbers a row that a shard of the classes adds to the loss, as [2, rows].

    They are its log-sum-exp and the label's logit, which is 0 if another shard holds the label.
    """
    columns = labels - first_class
    holds_label = (columns >= 0) & (columns < shard.shape[1])
    label_logits = shard.gather(1, (columns * holds_label).unsqueeze(1)).squeeze(1)
    return torch.stack([shard.logsumexp(1), label_logits * holds_label])


def combine_class_shards(summaries: Sequence[Tensor]) -> Tensor:
    """Return the mean loss, from the result of ``summarize_class_shard`` for every shard."""
    log_sum_exps, label_logits = torch.stack(summaries, dim=1)
    return (log_sum_exps.logsumexp(0) - label_logits.sum(0)).mean()
