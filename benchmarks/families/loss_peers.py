"""The losses of other libraries. Each is imported only when it is first called."""

import functools
import os
from collections.abc import Callable

import torch
from case import Work
from torch import Tensor

from families import missing


def liger_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Liger writes the gradient over the logits during this call."""
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, labels)


def _jax_step(logits: Tensor, labels: Tensor) -> Work:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    import jax
    import optax

    @jax.jit
    @jax.value_and_grad
    def loss_and_gradient(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    operands = jax.dlpack.from_dlpack(logits), jax.dlpack.from_dlpack(labels.int())

    def step() -> list[Tensor]:
        results = jax.block_until_ready(loss_and_gradient(*operands))
        return [torch.from_dlpack(result) for result in results]

    return step


def _tensorflow_step(logits: Tensor, labels: Tensor) -> Work:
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


def _on_first_call(make_step: Callable[[Tensor, Tensor], Work], *operands: Tensor) -> Work:
    step = functools.cache(lambda: make_step(*operands))
    return lambda: step()()


def other_frameworks(logits: Tensor, labels: Tensor) -> dict[str, Work | str]:
    """Return forward plus backward in JAX and TensorFlow, which share the memory of ``logits``."""
    elsewhere = None if logits.is_cpu else "it is measured on the CPU only"
    jax_step = _on_first_call(_jax_step, logits, labels)
    tensorflow_step = _on_first_call(_tensorflow_step, logits, labels)
    return {
        "JAX with optax": elsewhere or missing("jax") or missing("optax") or jax_step,
        "TensorFlow": elsewhere or missing("tensorflow") or tensorflow_step,
    }
