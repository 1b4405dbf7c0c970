"""Joins the parts that must share a device into groups, in the order in which they run."""

import dataclasses

from pydevsync._planning.parts import Part
from pydevsync._planning.record import FIRST_PART, ROOT_MODULE, USER_CODE, Record


@dataclasses.dataclass(frozen=True)
class Group:
    """Owners that lie on one device.

    Attributes:
        parts_by_position: The parts among them, by their positions in the order of the step.
    """

    owners: list[int] = dataclasses.field(default_factory=list)
    parts_by_position: dict[int, Part] = dataclasses.field(default_factory=dict)


def _running_order(record: Record, parts: list[Part]) -> list[int]:
    """Return the parts' owners. A part that never ran follows the one defined before it."""
    order = [owner for owner in record.order if owner >= FIRST_PART]
    for owner in range(FIRST_PART, FIRST_PART + len(parts)):
        if owner in record.order:
            continue
        if owner > FIRST_PART:
            order.insert(order.index(owner - 1) + 1, owner)
        else:
            # None is defined before it, so it follows the first that ran.
            order.insert(1, owner)
    return order


def _connected_sets(owners: list[int], pairs: list[tuple[int, int]]) -> dict[int, set[int]]:
    """Return for each owner all those to which a chain of pairs leads, and itself."""
    connected = {owner: {owner} for owner in owners}
    for first, second in pairs:
        joined = connected[first] | connected[second]
        for owner in joined:
            connected[owner] = joined
    return connected


def groups_of(record: Record, parts: list[Part]) -> list[Group]:
    """Return the groups. Each stands where its first part does, so a tied head is in the first.

    ``ROOT_MODULE`` is in the first group if any part must be with it, and otherwise in none.
    """
    order = _running_order(record, parts)
    colocated = [*record.colocated, (USER_CODE, order[0])]
    for owner, part in enumerate(parts, FIRST_PART):
        if part.is_table:
            colocated.append((USER_CODE, owner))
    if any(ROOT_MODULE in pair for pair in colocated):
        colocated.append((USER_CODE, ROOT_MODULE))
        order.insert(0, ROOT_MODULE)
    order.insert(0, USER_CODE)

    connected = _connected_sets(order, colocated)
    groups_by_lowest_owner: dict[int, Group] = {}
    for position, owner in enumerate(order):
        group = groups_by_lowest_owner.setdefault(min(connected[owner]), Group())
        group.owners.append(owner)
        if owner >= FIRST_PART:
            group.parts_by_position[position] = parts[owner - FIRST_PART]
    return list(groups_by_lowest_owner.values())
