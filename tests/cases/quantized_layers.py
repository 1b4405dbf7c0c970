"""Stand-ins for the layers of bitsandbytes, which keep their state as those of version 0.51 do.

The arithmetic is simpler: one code to a byte, and one scale to a row.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn


def quantize(weight, levels):
    """Return integer codes from -levels to levels, and the scale of each row."""
    scales = weight.detach().abs().amax(1, keepdim=True) / levels
    return (weight.detach() / scales).round().to(torch.int8), scales


class QuantState:
    """The scales of a 4-bit weight, which are quantized in turn with those in ``state2``."""

    def __init__(self, absmax, *, offset=None, state2=None):
        self.absmax = absmax
        self.offset = offset
        self.state2 = state2

    def scales(self):
        return self.absmax * self.state2.absmax + self.offset


class MatMul4Bit(torch.autograd.Function):
    """Its node holds the state for as long as the graph lives."""

    @staticmethod
    def forward(ctx, x, codes, state):
        ctx.codes = codes.view(codes.shape)
        ctx.state = state
        return F.linear(x, codes * state.scales())

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output @ (ctx.codes * ctx.state.scales()), None, None


class Params4bit(nn.Parameter):
    __module__ = "bitsandbytes.nn.modules"

    def to(self, *args, **kwargs):
        raise AssertionError("the real one moves the original's quant_state in place")


class Int8Params(nn.Parameter):
    __module__ = "bitsandbytes.nn.modules"
    to = Params4bit.to


@dataclasses.dataclass
class MatmulLtState:
    CB: torch.Tensor | None = None
    SCB: torch.Tensor | None = None
    idx: torch.Tensor | None = None


class Linear4bit(nn.Module):
    """The weight has a nested state, shares it with the layer, and refers to the layer."""

    def __init__(self, weight):
        super().__init__()
        codes, scales = quantize(weight, levels=7)
        small_codes, second_scale = quantize((scales - scales.mean()).T, levels=127)
        self.quant_state = QuantState(
            small_codes.T.contiguous(), offset=scales.mean(), state2=QuantState(second_scale)
        )
        self.weight = Params4bit(codes, requires_grad=False)
        self.weight.quant_state = self.quant_state
        self.weight.module = self

    def dequantized(self):
        return self.weight.data * self.weight.quant_state.scales()

    def forward(self, x):
        assert isinstance(self.weight, Params4bit)  # peft goes by the class
        assert self.weight.module is self and self.weight.quant_state is self.quant_state
        return MatMul4Bit.apply(x, self.weight, self.weight.quant_state)


class Linear8bitLt(nn.Module):
    """The first call moves the scales from the weight to the layer, and each notes its outliers."""

    def __init__(self, weight):
        super().__init__()
        codes, scales = quantize(weight, levels=127)
        self.state = MatmulLtState()
        self.weight = Int8Params(codes, requires_grad=False)
        self.weight.CB = codes
        self.weight.SCB = scales

    def dequantized(self):
        holder = self.state if self.weight.CB is None else self.weight
        return holder.CB * holder.SCB

    def forward(self, x):
        if self.weight.CB is not None:
            self.state.CB = self.weight.CB
            self.state.SCB = self.weight.SCB
            self.weight.CB = None
            self.weight.SCB = None
        self.state.idx = x.detach().abs().amax(0).argsort()
        output = F.linear(x, self.dequantized())
        self.weight.data = self.state.CB
        return output
