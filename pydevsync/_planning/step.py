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
from pydevsync._planning.arguments import ModelInputs
from pydevsync._planning.gradient_sums import GradientSums
from pydevsync._planning.parts import Part
from pydevsync._planning.record import FIRST_PART, ROOT_MODULE, USER_CODE, Allocation, Record, Use
from pydevsync._planning.simulator import Simulator
from pydevsync._planning.stand_ins import StandIn, stand_in_for

# The caching allocators of these devices hand out multiples of so many bytes.
_BLOCK_BYTES = {"cuda": 512, "xpu": 512}
_ADAM_MOMENTS = 2


@contextlib.contextmanager
def _leaving_no_trace(
    model: nn.Module, example: ModelInputs, device: torch.device
) -> Iterator[None]:
    """Run the block eagerly on one thread, and then restore the model and the random state."""
    snapshot = Snapshot(
        [model, example.args, example.kwargs, *_torch_private.global_module_hooks()]
    )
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


def _future_ties(model: nn.Module) -> dict[int, Tensor]:
    """Return, by the id of a meta weight, the one that transformers will put in its place.

    accelerate's ``init_empty_weights`` unties them.
    """
    ties: dict[int, Tensor] = {}
    for module in model.modules():
        tied_names = vars(module).get("all_tied_weights_keys")
        if not tied_names:
            continue
        weights = dict(module.named_parameters(remove_duplicate=False))
        for target_name, source_name in tied_names.items():
            target = weights.get(target_name)
            source = weights.get(source_name)
            if target is None or source is None or target is source:
                continue
            if target.is_meta and source.is_meta and target.shape == source.shape:
                ties[id(target)] = source
    return ties


def _skip_keys_of(model: nn.Module) -> Collection[str]:
    """Return the keywords, such as a cache's, that transformers tells accelerate not to move."""
    keys = getattr(model, "_skip_keys_device_placement", None)
    if not keys:
        return []
    return [keys] if isinstance(keys, str) else keys


def _find_loss(output: object) -> Tensor | None:
    """Return the output named ``loss``, or else the first output if it is one number."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(named, Tensor):
        return named
    first = output[0] if isinstance(output, tuple | list) and output else output
    if isinstance(first, Tensor) and first.numel() == 1 and first.requires_grad:
        return first
    return None


def _backward_roots(output: object) -> list[Tensor]:
    """Return the loss, or all the outputs if the caller will compute it from them."""
    loss = _find_loss(output)
    if loss is not None:
        return [loss] if loss.requires_grad else []
    leaves, _ = _tree.flatten(output, "plan_device_map", "the model's output")
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]


class _Step:
    """The phases of a step, as a dispatched model would take them. It changes the model."""

    def __init__(
        self, model: nn.Module, parts: list[Part], device: torch.device, record: Record
    ) -> None:
        self.record = record
        self.gradient_sums = GradientSums()
        self._model = model
        self._parts = parts
        self._device = device
        self._skip_keys = _skip_keys_of(model)
        # One stand-in for each parameter and buffer, by the id of the real tensor.
        self._weights_by_original: dict[int, StandIn] = {}
        self._ids_with_gradient: set[int] = set()
        self._kept_gradients: set[Allocation] = set()

    def _new_weight(self, tensor: Tensor, owner: int) -> StandIn:
        is_parameter = isinstance(tensor, nn.Parameter)
        weight = stand_in_for(
            tensor,
            self.record,
            self._device,
            owner=owner,
            use=Use.WEIGHTS,
            has_values=not is_parameter,
        )
        if is_parameter:
            _torch_private.mark_parameters([weight])
        if tensor.requires_grad:
            weight.requires_grad_()
            weight.register_post_accumulate_grad_hook(self._keep_gradient)
        return weight

    def _make_weights(self) -> dict[int, StandIn]:
        """Return a stand-in for each parameter and buffer, by its id. Tied ones get the same."""
        ties = _future_ties(self._model)
        replacements = {}
        for owner, part in enumerate(self._parts, FIRST_PART):
            for tensor in part.tensors():
                original = ties.get(id(tensor), tensor)
                if id(original) not in self._weights_by_original:
                    self._weights_by_original[id(original)] = self._new_weight(original, owner)
                weight = self._weights_by_original[id(original)]
                replacements[id(tensor)] = weight
                # A tied weight belongs to the first part that has it, and the others must join it.
                assert weight.allocation.owner is not None
                self.record.colocated.add((owner, weight.allocation.owner))
        return replacements

    def replace_weights(self) -> None:
        """Put a stand-in in the place of each parameter and buffer."""
        replacements = self._make_weights()
        for module in self._model.modules():
            for registry in (_torch_private.MODULE_PARAMETERS, _torch_private.MODULE_BUFFERS):
                tensors = getattr(module, registry)
                for name, tensor in list(tensors.items()):
                    tensors[name] = replacements.get(id(tensor), tensor)
            if isinstance(module, nn.RNNBase):
                # It would ask for the addresses of its new weights.
                vars(module)["flatten_parameters"] = lambda: None

    def _send(self, value: object, owner: int) -> Any:
        self.record.visit(owner)
        return moves.send(value, owner, self._device, self._skip_keys)

    def add_hooks(self) -> None:
        """Make each part send its arguments to itself, as accelerate's hooks will."""
        moves.silence_hooks(self._model)
        for owner, part in enumerate(self._parts, FIRST_PART):
            if isinstance(part.value, nn.Module):
                moves.add_hook(part.value, functools.partial(self._send, owner=owner))
            elif "." not in part.name:
                # The hook of the outermost module takes that module's own tensors to its device.
                self.record.colocated.add((ROOT_MODULE, owner))

    def batch_from(self, example: ModelInputs) -> ModelInputs:
        """Return the example with a stand-in in the place of each tensor."""

        def replace(tensor: Tensor) -> Tensor:
            stand_in = stand_in_for(tensor, self.record, self._device, owner=USER_CODE)
            return stand_in.requires_grad_(tensor.requires_grad)

        return moves.map_tensors(replace, example)

    def forward(self, batch: ModelInputs) -> object:
        with moves.FollowDevices():
            args, kwargs = self._send(batch, ROOT_MODULE)
            output = self._send(self._model(*args, **kwargs), USER_CODE)
        self.record.end_forward()
        torch.clear_autocast_cache()
        return output

    def _keep_gradient(self, weight: StandIn) -> None:
        """Move a new gradient to an allocation of its own, which lasts to the end of the step."""
        size = weight.nbytes
        if isinstance(weight.grad, StandIn):
            # It may be a slice of a larger gradient, which several weights then share.
            allocation = weight.grad.allocation
            is_counted = allocation in self._kept_gradients
            size = 0 if is_counted else max(size, allocation.size)
            self._kept_gradients.add(allocation)
        weight.grad = None
        if id(weight) not in self._ids_with_gradient:
            self._ids_with_gradient.add(id(weight))
            self.record.allocate(size, weight.allocation.owner, Use.GRADIENTS)

    def backward(self, roots: list[Tensor]) -> None:
        if not roots:
            raise RuntimeError(
                "no output requires a gradient, so there is no training step to plan. Pass "
                "training=False for inference"
            )
        self.gradient_sums.watch(roots)
        with torch.autocast(self._device.type, enabled=False):
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        self.gradient_sums.correct_record()

    def _trained_weights(self) -> list[StandIn]:
        """Return the weights that got a gradient, and those that another batch may reach.

        Those are in the same part, and differ only by a number in their name, as experts do.
        """
        families = {}
        for name, weight in self._model.named_parameters():
            if isinstance(weight, StandIn) and weight.requires_grad:
                name_without_numbers = re.sub(r"\d+", "", name)
                families[id(weight)] = (weight.allocation.owner, name_without_numbers)
        trained = {family for key, family in families.items() if key in self._ids_with_gradient}
        weights = self._weights_by_original.values()
        return [weight for weight in weights if families.get(id(weight)) in trained]

    def optimizer_step(self, optimizer_bytes: float) -> None:
        """Count the optimizer's state, and what torch's Adam allocates in its step."""
        trained = self._trained_weights()
        for weight in trained:
            self._keep_gradient(weight)
        for weight in trained:
            owner = weight.allocation.owner
            # The state is taken to be whole tensors like the weight, and perhaps a smaller one.
            moments, other_bytes = divmod(optimizer_bytes, weight.element_size())
            size = int(moments) * self.record.allocated_size(weight.nbytes)
            size += int(other_bytes * weight.numel())
            state = self.record.allocate(size, owner, Use.OPTIMIZER)
            state.start = 0  # it is there from the step before
            if moments >= _ADAM_MOMENTS:
                self.record.allocate(weight.nbytes, owner, Use.OPTIMIZER)


def record_step(
    model: nn.Module,
    parts: list[Part],
    example: ModelInputs,
    device: torch.device,
    *,
    training: bool,
    optimizer_bytes: float,
    guess_equal_rows: bool = False,
) -> Record:
    """Record a forward pass, or a whole training step in which the optimizer has its state."""
    record = Record(_BLOCK_BYTES.get(device.type, 1), guess_equal_rows=guess_equal_rows)
    step = _Step(model, parts, device, record)
    simulator = Simulator(record, device, step.gradient_sums)
    with _leaving_no_trace(model, example, device), contextlib.ExitStack() as stack:
        stack.callback(simulator.undo_writes)
        stack.enter_context(torch.set_grad_enabled(training))
        step.replace_weights()
        step.add_hooks()
        batch = step.batch_from(example)
        stack.enter_context(_torch_private.dispatching_to(simulator.dispatch))
        # A model that is training already may keep some of its modules in evaluation mode.
        if not (training and model.training):
            model.train(training)
        # No variable may hold the outputs, which a training loop frees before its backward pass.
        if training:
            roots = _backward_roots(step.forward(batch))
            step.backward(roots)
            step.optimizer_step(optimizer_bytes)
        else:
            step.forward(batch)
        record.finish()
    return record
