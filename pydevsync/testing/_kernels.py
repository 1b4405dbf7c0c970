"""Operators that torch calls on an accelerator, and that have no CPU kernel to stand in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from pydevsync.testing import _batch_norm

aten = torch.ops.aten
_aten_library = torch.library.Library("aten", "IMPL")


def _plus_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias.to(gates.dtype)


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next hidden state, the next cell, and a workspace that autograd does not need."""
    gates = _plus_bias(input_gates, input_bias) + _plus_bias(hidden_gates, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    next_cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * next_cell.tanh(), next_cell, gates.new_empty(0)


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the next hidden state, and a workspace that autograd does not need."""
    input_reset, input_update, input_new = _plus_bias(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _plus_bias(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    candidate = (input_new + reset * hidden_new).tanh()
    return candidate + update * (hidden - candidate), hidden.new_empty(0)


def register_recurrent_cells(dispatch_key: str) -> None:
    """Register the cells of LSTM and GRU.

    They are made of differentiable operators, so they replace torch's derivatives too.
    """
    for key in (dispatch_key, f"Autograd{dispatch_key}"):
        _aten_library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _aten_library.impl("_thnn_fused_gru_cell", _gru_cell, key)


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Return the output and a mask from the device's generator, which the CPU's kernel ignores."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    scale = 0.0 if p == 1 else 1 / (1 - p)
    return input.mul(mask).mul_(scale), mask


def _softmax(out_variant: OpOverload, input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Run the CPU's kernel, which itself refuses to make a float32 result of a 16-bit input."""
    if half_to_float:
        input = input.float()
    return out_variant(input, dim, False, out=input.new_empty(input.shape))


def _softmax_backward(
    out_variant: OpOverload, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    # The keyword for the result differs between softmax and log_softmax.
    out_name = out_variant._schema.arguments[-1].name
    result = out_variant(grad, output, dim, grad.dtype, **{out_name: grad.new_empty(grad.shape)})
    return result.to(input_dtype)


def _with_output_dtype(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a kernel that multiplies in the dtype of the result, its last positional argument."""

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        *operands, dtype = args
        left, right = operands[-2:]
        if left.dtype != right.dtype:
            raise RuntimeError("input dtypes must be the same")
        is_half = left.dtype in (torch.float16, torch.bfloat16)
        if dtype != left.dtype and not (is_half and dtype == torch.float32):
            raise RuntimeError(
                "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs"
            )
        return product(*(operand.to(dtype) for operand in operands), **kwargs)

    return kernel


def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Count integers too, as only CUDA's kernel does. Mixtures of experts rely on it."""
    values = input if input.is_floating_point() else input.double()
    return torch.histc(values, bins, min, max, out=values.new_empty(bins)).to(input.dtype)


def register_cuda_kernels() -> None:
    """Register the operators that torch calls only on CUDA, or in another way there."""
    kernels: dict[str, Callable[..., object]] = {
        "native_dropout": _dropout,
        "histc": _histc,
        **_batch_norm.KERNELS,
    }
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        for overload in (name, f"{name}.Tensor"):
            kernels[overload] = lambda *args: False
    for name in ("_softmax", "_log_softmax"):
        backward = f"{name}_backward_data"
        kernels[name] = functools.partial(_softmax, getattr(aten, name).out)
        kernels[backward] = functools.partial(_softmax_backward, getattr(aten, backward).out)
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        kernels[f"{name}.dtype"] = _with_output_dtype(getattr(torch, name))
        kernels[f"{name}.dtype_out"] = _with_output_dtype(getattr(torch, name))
    for name, kernel in kernels.items():
        _aten_library.impl(name, kernel, "CUDA")
