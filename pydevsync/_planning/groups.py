"""Joins the parts that must share a device into groups, in the order in which they run."""

import dataclasses

from pydevsync._planning.parts import Part
from pydevsync._planning.record import CALLER, FIRST_PART, ROOT, Record


@dataclasses.dataclass(frozen=True)
class Group:
    """Places that lie on one device, and the parts among them by their rank in the step."""

    places: list[int]
    parts: dict[int, Part]


def _running_order(record: Record, parts: list[Part]) -> list[int]:
    """Return the places of the parts. One that never ran follows the one defined before it."""
    order = [place for place in record.order if place >= FIRST_PART]
    for place in range(FIRST_PART, FIRST_PART + len(parts)):
        if place not in record.order:
            position = order.index(place - 1) + 1 if place > FIRST_PART else min(1, len(order))
            order.insert(position, place)
    return order


def groups_of(record: Record, parts: list[Part]) -> list[Group]:
    """Return the groups. Each stands where its first part does, so a tied head is in the first.

    ``ROOT`` is in the first group if any part must be with it, and otherwise in none.
    """
    order = _running_order(record, parts)
    pairs = [*record.meetings, (CALLER, order[0])]
    pairs += [(CALLER, place) for place, part in enumerate(parts, FIRST_PART) if part.is_table]
    if any(ROOT in pair for pair in pairs):
        pairs.append((CALLER, ROOT))
        order.insert(0, ROOT)
    order.insert(0, CALLER)

    companions = {place: {place} for place in order}
    for one, other in pairs:
        joined = companions[one] | companions[other]
        companions.update(dict.fromkeys(joined, joined))
    groups: dict[int, Group] = {}
    for rank, place in enumerate(order):
        group = groups.setdefault(min(companions[place]), Group([], {}))
        group.places.append(place)
        if place >= FIRST_PART:
            group.parts[rank] = parts[place - FIRST_PART]
    return list(groups.values())
