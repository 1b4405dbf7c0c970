"""Carries out a route on which all ranks have agreed.

Data goes as packed bytes, which covers every dtype and length on every back end. Only sums in
float32 and float64 are left to the back end; others are made here, in rank order.
"""

import functools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import Packet, Tensors
from pydevsync._backends.reference_bulk import slot
from pydevsync._collectives.execution import execute
from pydevsync._collectives.operands import even_sizes
from pydevsync._collectives.plan import Plan
from pydevsync._migration import migrate_tensors
from pydevsync._transport.copies import ALIGNMENT, batches, copy_all, layout, pick
from pydevsync.distributed._route import Route, Shape
from pydevsync.distributed._team import Team

# Tensors are summed in buckets of about this size.
_BUCKET_BYTES = 16 << 20
# Up to this size every rank gets all the terms, which takes one step rather than two.
_ONE_STEP_BYTES = 256 << 10


def with_length(shape: Sequence[int], dim: int, length: int) -> Shape:
    dim %= len(shape)
    return (*shape[:dim], length, *shape[dim + 1 :])


class Transfer:
    def __init__(self, team: Team, wire: torch.device) -> None:
        self.team, self.wire = team, wire

    def _empty(self, count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return backend_for(self.wire).fresh(torch.empty(count, dtype=dtype, device=self.wire))

    def _pack(self, tensors: Tensors, size: int = 0) -> Tensor:
        dtypes = memory.dtypes(tensors)
        offsets, needed = layout(memory.counts(tensors), dtypes)
        packet = Packet(self._empty(max(size, needed)), offsets, dtypes)
        if tensors:
            backend_for(self.wire).pack(packet, migrate_tensors(list(tensors), self.wire))
        return packet.buffer

    def _send(self, route: Route, pieces: Sequence[Tensors], sizes: list[int]) -> Sequence[Tensor]:
        """``pieces[j]`` go to rank j, and ``sizes[i]`` bytes come from rank i."""
        team = self.team
        if route.cut is None and route.dst is None and route.src is None:
            return team.gather_bytes(self._pack(pieces[0], max(*sizes, ALIGNMENT)))
        if route.cut is None and route.src is not None:
            buffer = self._pack(pieces[0], max(*sizes, ALIGNMENT))
            with team.talking():
                dist.broadcast(buffer, team.ranks[route.src], team.group)
            return [buffer] * team.size
        sent = [layout(memory.counts(row), memory.dtypes(row))[1] for row in pieces]
        outgoing, incoming = self._pack([t for row in pieces for t in row]), self._empty(sum(sizes))
        with team.talking():
            dist.all_to_all_single(incoming, outgoing, sizes, sent, team.group)
        return incoming.split_with_sizes(sizes)

    def deliver(
        self,
        route: Route,
        tensors: Tensors,
        devices: Sequence[torch.device],
        shapes: Sequence[Sequence[Shape]],
        cuts: Sequence[Sequence[Sequence[int]]],
    ) -> list[Tensor]:
        """This rank's outputs, if it is a receiver.

        ``shapes[i]`` are those of rank i's tensors, and ``cuts`` is as ``Plan.sizes``.
        """
        team, dtypes = self.team, memory.dtypes(tensors)
        ranks = range(team.size)
        senders = [i for i in ranks if route.src in (None, i) and route.dst in (None, team.rank)]
        pieces: Sequence[Tensors] = [[] for _ in ranks]
        if route.src in (None, team.rank) and route.cut is not None:
            parts = [
                t.split_with_sizes(s, route.cut)
                for t, s in zip(tensors, cuts[team.rank], strict=True)
            ]
            pieces = list(zip(*parts, strict=True))
        elif route.src in (None, team.rank):
            pieces = [tensors if route.dst in (None, j) else [] for j in ranks]
        coming = {i: shapes[i] for i in senders}
        for i in senders if route.cut is not None else ():
            lengths = (sizes[team.rank] for sizes in cuts[i])
            coming[i] = [
                with_length(s, route.cut or 0, n) for s, n in zip(shapes[i], lengths, strict=True)
            ]
        layouts = {i: layout(list(map(math.prod, coming[i])), dtypes) for i in senders}
        buffers = self._send(route, pieces, [layouts[i][1] if i in layouts else 0 for i in ranks])
        if not senders:
            return []
        terms = [
            list(
                map(
                    functools.partial(slot, Packet(buffers[i], layouts[i][0], dtypes)),
                    range(len(dtypes)),
                    coming[i],
                )
            )
            for i in senders
        ]
        sources = [[self.wire] * len(dtypes)] * len(terms)
        return execute(terms, Plan(sources, [devices], join=route.join, op=route.op))[0]

    def _reduce_flat(self, flat: Tensor, op: str) -> Tensor:
        """It may overwrite ``flat``."""
        team, here = self.team, [self.wire]
        if op in ("sum", "mean") and flat.dtype in (torch.float32, torch.float64):
            with team.talking():
                dist.all_reduce(flat, group=team.group)
            return flat.div_(team.size) if op == "mean" else flat
        whole = [[(len(flat),)]] * team.size
        if flat.nbytes <= _ONE_STEP_BYTES:
            return self.deliver(Route(op=op), [flat], here, whole, ())[0]
        sizes = even_sizes(len(flat), team.size)
        own = self.deliver(Route(cut=0, op=op), [flat], here, whole, [[sizes]] * team.size)
        return self.deliver(Route(join=0), own, here, [[(size,)] for size in sizes], ())[0]

    def _reduce_bucket(self, tensors: Tensors, op: str) -> Tensors:
        counts, dtype = memory.counts(tensors), tensors[0].dtype
        if not sum(counts):
            return list(map(torch.empty_like, tensors))
        # Strides may differ by rank, so they must not decide how many bytes are sent.
        if len(tensors) == 1:
            (tensor,), flat = tensors, self._empty(counts[0], dtype)
            copy_all([[flat.view(tensor.shape)]], tensors)
            total = migrate_tensors(
                self._reduce_flat(flat, op).resize_(tensor.shape), tensor.device
            )
            return [total if tensor.is_contiguous() else torch.empty_like(tensor).copy_(total)]
        offsets, size = layout(counts, [dtype] * len(tensors))
        # Zeros, since the gaps between the tensors are summed too.
        packet = Packet(self._empty(size).zero_(), offsets, [dtype] * len(tensors))
        local = (
            tensors
            if set(memory.devices(tensors)) == {self.wire}
            else migrate_tensors(list(tensors), self.wire)
        )
        backend_for(self.wire).pack(packet, local)
        total = self._reduce_flat(packet.buffer.view(dtype), op).view(torch.uint8)
        outputs = list(map(torch.empty_like, local))
        backend_for(self.wire).unpack(outputs, packet._replace(buffer=total))
        if local is tensors:
            return outputs
        return execute([outputs], Plan([memory.devices(outputs)], [memory.devices(tensors)]))[0]

    def all_reduce(self, tensors: Tensors, op: str) -> list[Tensor]:
        sizes, dtypes = memory.sizes_in_bytes(tensors), memory.dtypes(tensors)
        groups: dict[object, list[int]] = {}
        for index, dtype in enumerate(dtypes):
            groups.setdefault(index if sizes[index] >= _BUCKET_BYTES else dtype, []).append(index)
        results = list(tensors)
        for indices in groups.values():
            for batch in batches(pick(sizes, indices), _BUCKET_BYTES):
                chosen = pick(indices, batch)
                outputs = self._reduce_bucket(pick(tensors, chosen), op)
                for index, output in zip(chosen, outputs, strict=True):
                    results[index] = output
        return results
