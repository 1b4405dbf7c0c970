"""The types of the tuples that the native modules take.

Each has the name of its ``std::tuple`` in the header that its section names, and the comment above
it lists the fields. They are plain tuples, because every call of a kernel builds several, and a
named tuple takes a Python call to build. _cpu.pyi and _cuda.pyi say which function takes which.
"""

from collections.abc import Sequence

# Where a tensor's first value is in memory, or 0 for a tensor that is absent.
Address = int
# A value of ``memory.DTYPE_CODES``. In a copy, any other dtype has its item size, negated.
DtypeCode = int
Sizes = Sequence[int]

# csrc/common/arguments.h

# address, dtype, strides
ViewArgs = tuple[Address, DtypeCode, Sizes]
# ignore_index, label_smoothing, logit_scale, softcap, z_loss, reduction
OptionArgs = tuple[int, float, float, float, float, int]
# shape, logits, soft targets, labels, class weights, first_class, total_classes, options
LossArgs = tuple[Sizes, ViewArgs, ViewArgs, Address, Address, int, int, OptionArgs]
# out, saved rows, factor, factor_step (1 if each row has a factor of its own, and otherwise 0)
GradientArgs = tuple[ViewArgs, Address, Address, int]
# dtype, rows, parts, stats, labels, class weights, classes, options, loss, divisor, saved rows
FinishArgs = tuple[
    DtypeCode, int, int, Address, Address, Address, int, OptionArgs, Address, Address, Address
]
# shape, values, factor
ScaleArgs = tuple[Sizes, ViewArgs, Address]
# The fields of ``native.ContiguousProblem``.
ContiguousArgs = tuple[Address, DtypeCode, int, int, Address, OptionArgs, DtypeCode, Address]

# csrc/common/token_arguments.h

# ignore_index, logit_scale, softcap, teacher_logit_scale, teacher_softcap, beta, all_statistics
TokenOptionArgs = tuple[int, float, float, float, float, float, bool]
# shape, logits, teacher, out, labels, options, stats, factor, factor_step
TokenArgs = tuple[
    Sizes, ViewArgs, ViewArgs, ViewArgs, Address, TokenOptionArgs, Address, Address, int
]

# csrc/common/bulk_arguments.h

# A tensor with gaps: its index in the list, the number of adjacent elements in each of its runs,
# and the number of elements from the start of one run to the start of the next.
PitchedArgs = tuple[int, int, int]
# The sources or the targets of a copy: addresses, dtypes, and the tensors with gaps
SideArgs = tuple[Sequence[Address], Sequence[DtypeCode], Sequence[PitchedArgs]]
# the addresses of each list of inputs and then of outputs, the number of lists of inputs, dtypes,
# element counts, and the operation's index in ``interface.OPS``
ReduceArgs = tuple[Sequence[Sequence[Address]], int, Sequence[DtypeCode], Sizes, int]
# addresses, sizes in bytes, and an array with a zeroed sum for each tensor
FingerprintArgs = tuple[Sequence[Address], Sizes, Address]

# csrc/cuda/module.cpp

# a device's index, and the raw handle of a stream on it
StreamArgs = tuple[int, int]

# csrc/cuda/schedule.h, as Job, Step and Instruction. pydevsync._transport.schedules has named
# tuples that fit these, and explains their fields.

_Pairs = Sequence[tuple[int, int]]
JobArgs = tuple[int, int, _Pairs, _Pairs]
StepArgs = tuple[int, int, Sequence[JobArgs], Sequence[int], Sequence[int]]
InstructionArgs = tuple[_Pairs, StepArgs | None, _Pairs]
