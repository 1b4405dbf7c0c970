"""Records one step of a model on stand-ins, and leaves the model as it was."""

import contextlib
import functools
import gc
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync import _torch_private, _tree
from pydevsync._batches.sandbox import host_generators_kept
from pydevsync._batches.undo import Snapshot
from pydevsync._planning import moves
from pydevsync._planning.gradient_sums import GradientSums
from pydevsync._planning.operators import Operators
from pydevsync._planning.parts import Part
from pydevsync._planning.record import CALLER, FIRST_PART, ROOT, Allocation, Record, Use
from pydevsync._planning.stand_ins import StandIn, stand_in_for
from pydevsync._planning.values import Arguments

# The caching allocators of these devices hand out multiples of so many bytes.
_GRANULES = {"cuda": 512, "xpu": 512}


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module, example: Arguments, device: torch.device) -> Iterator[None]:
    snapshot = Snapshot([model, example, *_torch_private.global_module_hooks()])
    with contextlib.ExitStack() as stack:
        stack.callback(snapshot.restore)
        stack.enter_context(host_generators_kept())
        stack.enter_context(torch.random.fork_rng([device.index], device_type=device.type))
        stack.enter_context(torch.accelerator.device_index(device.index))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(torch.clear_autocast_cache)
        if gc.isenabled():
            # A real step cannot count on the collector either, and the plan must not vary.
            gc.disable()
            stack.callback(gc.enable)
        if torch.get_default_device().type == "meta":
            stack.enter_context(torch.device("cpu"))
        yield


def _ties_to_come(model: nn.Module) -> dict[int, Tensor]:
    """Return, by the id of a meta weight, the one that transformers will put in its place.

    accelerate's ``init_empty_weights`` unties them.
    """
    ties: dict[int, Tensor] = {}
    for module in model.modules():
        if not (names := vars(module).get("all_tied_weights_keys")):
            continue
        weights = dict(module.named_parameters(remove_duplicate=False))
        for target_name, source_name in names.items():
            target = weights.get(target_name)
            source = weights.get(source_name)
            if target is None or source is None or target is source:
                continue
            if target.is_meta and source.is_meta and target.shape == source.shape:
                ties[id(target)] = source
    return ties


def _keys_not_sent(model: nn.Module) -> Collection[str]:
    keys = getattr(model, "_skip_keys_device_placement", None) or ()
    return [keys] if isinstance(keys, str) else keys


def _loss_in(output: Any) -> Tensor | None:
    """Return the output named ``loss``, or else the first output if it is one number."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        return named
    first = output[0] if isinstance(output, tuple | list) and output else output
    if isinstance(first, Tensor) and first.numel() == 1 and first.requires_grad:
        return first
    return None


def _backward_roots(output: Any) -> list[Tensor]:
    """Return the loss, or all the outputs if the caller will compute it from them."""
    if (loss := _loss_in(output)) is not None:
        return [loss] if loss.requires_grad else []
    leaves, _ = _tree.flatten(output, "plan_device_map", "the model's output")
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]


class _Step:
    def __init__(
        self, model: nn.Module, parts: list[Part], device: torch.device, record: Record
    ) -> None:
        self.record = record
        self.sums = GradientSums()
        self._model = model
        self._parts = parts
        self._device = device
        self._skip = _keys_not_sent(model)
        self._weights: dict[int, StandIn] = {}
        self._with_gradient: set[int] = set()
        self._kept_gradients: set[Allocation] = set()

    def _new_weight(self, tensor: Tensor, place: int) -> StandIn:
        is_parameter = isinstance(tensor, nn.Parameter)
        weight = stand_in_for(
            tensor,
            self.record,
            self._device,
            place=place,
            use=Use.WEIGHTS,
            has_values=not is_parameter,
        )
        if is_parameter:
            _torch_private.mark_parameters([weight])
        if tensor.requires_grad:
            weight.requires_grad_()
            weight.register_post_accumulate_grad_hook(self._keep_gradient)
        return weight

    def replace_weights(self) -> None:
        """Put a stand-in in the place of each parameter and buffer."""
        ties = _ties_to_come(self._model)
        replacements = {}
        for place, part in enumerate(self._parts, FIRST_PART):
            for tensor in part.tensors():
                original = ties.get(id(tensor), tensor)
                if id(original) not in self._weights:
                    self._weights[id(original)] = self._new_weight(original, place)
                weight = replacements[id(tensor)] = self._weights[id(original)]
                assert weight.shared.allocation.place is not None
                self.record.meetings.add((place, weight.shared.allocation.place))
        for module in self._model.modules():
            for kind in (_torch_private.MODULE_PARAMETERS, _torch_private.MODULE_BUFFERS):
                tensors = getattr(module, kind)
                for name, tensor in list(tensors.items()):
                    tensors[name] = replacements.get(id(tensor), tensor)
            if isinstance(module, nn.RNNBase):
                # It would ask for the addresses of its new weights.
                vars(module)["flatten_parameters"] = lambda: None

    def _send(self, value: Any, place: int) -> Any:
        self.record.visit(place)
        return moves.send(value, place, self._device, self._skip)

    def add_hooks(self) -> None:
        moves.silence_hooks(self._model)
        for place, part in enumerate(self._parts, FIRST_PART):
            if isinstance(part.value, nn.Module):
                moves.add_hook(part.value, functools.partial(self._send, place=place))
            elif "." not in part.name:
                # The hook of the outermost module takes that module's own tensors to its device.
                self.record.meetings.add((ROOT, place))

    def batch_from(self, example: Arguments) -> Arguments:
        def replace(tensor: Tensor) -> Tensor:
            stand_in = stand_in_for(tensor, self.record, self._device, place=CALLER)
            return stand_in.requires_grad_(tensor.requires_grad)

        return moves.map_tensors(replace, example)

    def forward(self, batch: Arguments) -> Any:
        with moves.FollowDevices():
            args, kwargs = self._send(batch, ROOT)
            output = self._send(self._model(*args, **kwargs), CALLER)
        self.record.end_forward()
        torch.clear_autocast_cache()
        return output

    def _keep_gradient(self, weight: StandIn) -> None:
        """Move a new gradient to an allocation of its own, which lasts to the end of the step."""
        size = weight.nbytes
        if isinstance(weight.grad, StandIn):
            # It may be a slice of a larger gradient, which several weights then share.
            allocation = weight.grad.shared.allocation
            size = 0 if allocation in self._kept_gradients else max(size, allocation.size)
            self._kept_gradients.add(allocation)
        weight.grad = None
        if id(weight) not in self._with_gradient:
            self._with_gradient.add(id(weight))
            self.record.allocate(size, weight.shared.allocation.place, Use.GRADIENTS)

    def backward(self, roots: list[Tensor]) -> None:
        if not roots:
            raise RuntimeError(
                "no output requires a gradient, so there is no training step to plan. Pass "
                "training=False for inference"
            )
        self.sums.watch(roots)
        with torch.autocast(self._device.type, enabled=False):
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        self.sums.correct_record()

    def _trained_weights(self) -> list[StandIn]:
        """Return the weights that got a gradient, and those that another batch may reach.

        Those are in the same part, and differ only by a number in their name, as experts do.
        """
        kinds = {}
        for name, weight in self._model.named_parameters():
            if isinstance(weight, StandIn) and weight.requires_grad:
                kinds[id(weight)] = weight.shared.allocation.place, re.sub(r"\d+", "", name)
        reached = {kind for key, kind in kinds.items() if key in self._with_gradient}
        return [weight for weight in self._weights.values() if kinds.get(id(weight)) in reached]

    def update(self, optimizer_bytes: float) -> None:
        """Count the optimizer's state, and what torch's Adam allocates in its step."""
        trained = self._trained_weights()
        for weight in trained:
            self._keep_gradient(weight)
        for weight in trained:
            place = weight.shared.allocation.place
            moments, rest = divmod(optimizer_bytes, weight.element_size())
            size = int(moments) * self.record.rounded(weight.nbytes) + int(rest * weight.numel())
            self.record.allocate(size, place, Use.OPTIMIZER).start = 0
            if moments >= 2:
                self.record.allocate(weight.nbytes, place, Use.OPTIMIZER)


def record_step(
    model: nn.Module,
    parts: list[Part],
    example: Arguments,
    device: torch.device,
    *,
    training: bool,
    optimizer_bytes: float,
    is_lopsided: bool = False,
) -> Record:
    """Record a forward pass, or a whole training step in which the optimizer has its state."""
    record = Record(_GRANULES.get(device.type, 1), is_lopsided=is_lopsided)
    step = _Step(model, parts, device, record)
    operators = Operators(record, device, step.sums)
    with _leaving_no_trace(model, example, device), contextlib.ExitStack() as stack:
        stack.callback(operators.undo_writes)
        stack.enter_context(torch.set_grad_enabled(training))
        step.replace_weights()
        step.add_hooks()
        batch = step.batch_from(example)
        stack.enter_context(_torch_private.dispatching_to(operators.dispatch))
        # A model that is training already may keep some of its modules in evaluation mode.
        if not (training and model.training):
            model.train(training)
        if training:
            roots = _backward_roots(step.forward(batch))
            step.backward(roots)
            step.update(optimizer_bytes)
        else:
            step.forward(batch)
        record.finish()
    return record
