"""The record of one step: what was allocated, when, and for which part of the model.

Memory and work belong to an owner, which is a number for something that lies on one device. Which
device that is stays open until the search. The owners are the model's parts, and two more.
"""

import collections
import dataclasses
import enum

USER_CODE = 0  # the owner of the batch, to which the outputs return
ROOT_MODULE = 1  # the outermost module, whose arguments accelerate sends to its main device
FIRST_PART = 2


class Use(enum.Enum):
    """What memory is for, in the words of the table and the errors."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


@dataclasses.dataclass(eq=False, slots=True)
class Allocation:
    """A block of memory, which exists from the time ``start`` until just before ``end``.

    Attributes:
        owner: None while nothing has shown on which device it would be.
        default_owner: The owner that last did work before it, which counts if it never gets one.
        end: None if it outlasts the step.
        source: What it is a copy of. On one device no copy is made, and the source lives longer.
        has_gradient: Whether it is a copy through which a gradient has gone back to its source.
    """

    size: int
    owner: int | None
    default_owner: int
    use: Use
    start: int
    end: int | None = None
    source: "Allocation | None" = None
    has_gradient: bool = False

    def is_alive_at(self, time: int) -> bool:
        return self.start <= time and (self.end is None or time < self.end)


class Record:
    """Collects the allocations and the work of a step. Time is the count of allocations so far.

    Args:
        block_bytes: The device's allocator hands out multiples of this size.
        guess_equal_rows: Whether guessed values are the same for all tokens, which then all take
            the same experts.

    Attributes:
        operations: By owner, its floating-point operations in products.
        written_bytes: By owner, the size of all its results.
        order: The owners as keys, in the order of their first use.
        colocated: The pairs of owners that must be on one device, as the operands of one operator.
        forward_end: The last time in the forward pass.
        has_guesses: Whether the model has read a value that depends on its weights.
    """

    def __init__(self, block_bytes: int, *, guess_equal_rows: bool) -> None:
        self.guess_equal_rows = guess_equal_rows
        self.allocations: list[Allocation] = []
        self.operations: collections.Counter[int] = collections.Counter()
        self.written_bytes: collections.Counter[int] = collections.Counter()
        self.order: dict[int, None] = {}
        self.colocated: set[tuple[int, int]] = set()
        self.has_guesses = False
        self.is_forward = True
        self.forward_end = 0
        self._is_finished = False
        self._block_bytes = block_bytes
        self._last_owner = USER_CODE

    def allocated_size(self, size: int) -> int:
        """Return the bytes that the device's allocator takes for a request."""
        return round_up(size, self._block_bytes)

    def allocate(self, size: int, owner: int | None, use: Use = Use.ACTIVATIONS) -> Allocation:
        allocation = Allocation(
            self.allocated_size(size),
            owner=owner,
            default_owner=self._last_owner,
            use=use,
            start=len(self.allocations),
        )
        self.allocations.append(allocation)
        return allocation

    def free(self, allocation: Allocation) -> None:
        if not self._is_finished:
            allocation.end = len(self.allocations)

    def end_forward(self) -> None:
        self.is_forward = False
        self.forward_end = len(self.allocations) - 1

    def finish(self) -> None:
        """End the step, so that whatever is left outlasts it."""
        self._is_finished = True

    def visit(self, owner: int) -> None:
        """Note that the step has come to an owner."""
        self.order.setdefault(owner)
        self._last_owner = owner

    def colocate(self, operands: list[Allocation]) -> int | None:
        """Note that one operator takes all these operands, and return the owner of its work.

        That is the owner of the largest operand, or None if no operand has one yet.
        """
        owned = [operand for operand in operands if operand.owner is not None]
        if not owned:
            return None
        owner = max(owned, key=lambda operand: operand.size).owner
        assert owner is not None
        self.visit(owner)
        for operand in operands:
            if operand.owner is None:
                operand.owner = owner
            elif operand.owner != owner and self.is_forward:
                self.colocated.add((owner, operand.owner))
        return owner

    def add_work(self, owner: int | None, *, operations: int = 0, written_bytes: int = 0) -> None:
        if owner is None:
            owner = self._last_owner
        self.operations[owner] += operations
        self.written_bytes[owner] += written_bytes
