"""Runs a call that mixes real tensors with meta ones, which have no values that could be moved."""

from torch import nn

from pydevsync._align.calls import Call, has_own_operations, tensors_in
from pydevsync._align.mismatches import NO_META_VALUES, is_about_devices, mismatch_error
from pydevsync._align.policy import Policy


def has_meta_operand(call: Call) -> bool:
    """Return whether an operand has no values. A subclass on the meta device may keep its own."""
    return any(tensor.is_meta for tensor in call.tensors() if not has_own_operations(tensor))


def has_meta_result(call: Call) -> bool:
    """Return whether the operands alone show that the result will be on the meta device."""
    written = call.written_tensors()
    if written:
        return all(tensor.is_meta for tensor in written)
    tensors = call.tensors()
    real_non_scalars = [tensor for tensor in tensors if not tensor.is_meta and tensor.dim() > 0]
    if not real_non_scalars:
        return True
    are_indices = not any(tensor.is_floating_point() for tensor in real_non_scalars)
    return tensors[0].is_meta and are_indices


def _is_meta_layer(call: Call) -> bool:
    weight = call.layer_weight()
    if weight is None or not weight.is_meta:
        return False
    # A normalisation may have only buffers.
    return isinstance(weight, nn.Parameter) or call.name.endswith("_norm")


def run_with_meta_operands(call: Call, policy: Policy) -> object:
    """Run a call as torch does, unless it would put what a meta tensor lacks into a real one.

    torch then often raises nothing: it skips a write, or returns uninitialized memory. A model on
    the meta device is run for its shapes, so its layers return meta tensors in place of that.
    """
    may_need_values = not has_meta_result(call)
    if may_need_values and call.written_tensors():
        raise mismatch_error(call, NO_META_VALUES)
    try:
        result = call.run()
    except RuntimeError as error:
        if may_need_values and is_about_devices(error):
            raise mismatch_error(call, NO_META_VALUES) from error
        raise
    if all(tensor.is_meta for tensor in tensors_in(result)):
        return result
    if _is_meta_layer(call) and not policy.strict:
        return call.run_with(lambda tensor: tensor.to("meta"))
    if may_need_values:
        raise mismatch_error(call, NO_META_VALUES)
    return result
