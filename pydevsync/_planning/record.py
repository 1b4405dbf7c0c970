"""The record of one step: what was allocated, when, and for which part of the model."""

import collections
import dataclasses
import enum

# A place is a number for something that lies on one device. The model's parts follow these two.
CALLER = 0  # where the batch comes from, and the outputs return to
ROOT = 1  # where accelerate sends the arguments of the outermost module
FIRST_PART = 2


class Use(enum.Enum):
    """What memory is for, in the words of the table and the errors."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    ACTIVATIONS = "activations"


@dataclasses.dataclass(eq=False, slots=True)
class Allocation:
    """A block of memory, which exists from the time ``start`` until just before ``end``.

    Attributes:
        place: None while nothing has shown on which device it would be.
        nearby_place: Where work was last done before it, which counts if nothing ever shows that.
        end: None if it outlasts the step.
        source: What it is a copy of. On one device no copy is made, and the source lives longer.
        has_gradient: Whether it is a copy through which a gradient has gone back to its source.
    """

    size: int
    place: int | None
    nearby_place: int
    use: Use
    start: int
    end: int | None = None
    source: "Allocation | None" = None
    has_gradient: bool = False


class Record:
    """Collects the allocations and the work of a step. Time is the count of allocations so far.

    Attributes:
        operations: By place, its floating-point operations in products.
        written_bytes: By place, the size of all its results.
        order: The places, in the order of their first use.
        meetings: Pairs of places whose tensors are operands of one operator, on one device.
        forward_end: The last time in the forward pass.
        is_lopsided: Whether guesses are the same for all tokens, which then take the same experts.
        has_guesses: Whether the model has read a value that depends on its weights.
    """

    def __init__(self, granule: int, *, is_lopsided: bool) -> None:
        self.is_lopsided = is_lopsided
        self.allocations: list[Allocation] = []
        self.operations: collections.Counter[int] = collections.Counter()
        self.written_bytes: collections.Counter[int] = collections.Counter()
        self.order: dict[int, None] = {}
        self.meetings: set[tuple[int, int]] = set()
        self.has_guesses = False
        self.is_forward = True
        self.forward_end = 0
        self._is_finished = False
        self._granule = granule
        self._last_place = CALLER

    def rounded(self, size: int) -> int:
        """Return the bytes that the device's allocator takes for a request."""
        return -(-size // self._granule) * self._granule

    def allocate(self, size: int, place: int | None, use: Use = Use.ACTIVATIONS) -> Allocation:
        allocation = Allocation(
            self.rounded(size),
            place=place,
            nearby_place=self._last_place,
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

    def visit(self, place: int) -> None:
        self.order.setdefault(place)
        self._last_place = place

    def meet(self, operands: list[Allocation]) -> int | None:
        """Note that one operator takes all these operands, and return the place where it runs."""
        placed = [operand for operand in operands if operand.place is not None]
        if not placed:
            return None
        place = max(placed, key=lambda operand: operand.size).place
        assert place is not None
        self.visit(place)
        for operand in operands:
            if operand.place is None:
                operand.place = place
            elif operand.place != place and self.is_forward:
                self.meetings.add((place, operand.place))
        return place

    def add_work(self, place: int | None, operations: int, written_bytes: int) -> None:
        place = self._last_place if place is None else place
        self.operations[place] += operations
        self.written_bytes[place] += written_bytes
