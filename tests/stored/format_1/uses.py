"""How each stored object is used. write.py records these results, and the tests repeat them.

The inputs come from formulas, since random numbers may change with torch's version.
"""

import math

import torch

CLASSES = 11
FEATURES = 4


def values(*shape):
    """Return float32 values between -3 and 3, with no pattern that a loss could exploit."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64)
    return (3 * torch.sin(1.7 * steps.square())).float().view(shape)


def labels(*shape):
    """Return class indices, of which every fourth is -100."""
    steps = torch.arange(math.prod(shape))
    return (steps * 7 % CLASSES).masked_fill(steps % 4 == 2, -100).view(shape)


def probabilities(*shape):
    return values(*shape).flip(-1).softmax(-1)


def use_loss(loss_function):
    """Return the loss of (batch, time, classes) logits, and their gradient."""
    logits = values(2, 5, CLASSES).requires_grad_()
    loss = loss_function(logits * 1, labels(2, 5))
    loss.backward()
    return {"loss": loss.detach(), "gradient": logits.grad}


def use_wrapper(wrapper):
    """Return the outputs of a DataParallel wrapper, and the gradients of its model."""
    output = wrapper(values(3, 5, FEATURES))
    outputs = output if isinstance(output, list) else [output]
    sum(part.cpu().square().sum() for part in outputs).backward()
    return {
        "outputs": [part.detach().cpu() for part in outputs],
        "gradients": [parameter.grad.cpu() for parameter in wrapper.parameters()],
    }


def use_language_model(model):
    """Return the loss and gradients of one training step, and its logits if it has any."""
    output = model(input_ids=labels(2, 6).clamp(min=0), labels=labels(2, 6))
    output.loss.backward()
    return {
        "loss": output.loss.detach(),
        "logits": None if output.logits is None else output.logits.detach(),
        "gradients": [parameter.grad for parameter in model.parameters()],
    }


def program_inputs(name):
    """Return the arguments of the exported program of this name."""
    input = values(2, 5, FEATURES if name.startswith("linear") else CLASSES)
    if name.endswith("soft_targets"):
        return input, probabilities(2, 5, CLASSES)
    return input, labels(2, 5)


def use_program(program, name):
    with torch.no_grad():
        return program.module()(*program_inputs(name))
