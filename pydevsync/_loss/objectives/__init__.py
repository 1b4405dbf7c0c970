"""The mathematics of a row: what a loss computes from logits, wherever they come from.

Start with ``objective.py``, which says what the pipeline asks of an objective. ``divergence.py``
is the shortest example.
"""

from pydevsync._loss.objectives.cross_entropy import CrossEntropy
from pydevsync._loss.objectives.divergence import Divergence
from pydevsync._loss.objectives.objective import BlockResult, KernelObjective, Objective, Outputs
from pydevsync._loss.objectives.token_statistics import TokenFields

__all__ = [
    "CROSS_ENTROPY",
    "DIVERGENCE",
    "KERNEL_OBJECTIVES",
    "BlockResult",
    "KernelObjective",
    "Objective",
    "Outputs",
    "TokenFields",
]

CROSS_ENTROPY = CrossEntropy()
DIVERGENCE = Divergence()

# An operator cannot take an object, so the fused head finds its objective here by name. It runs
# only the kernels, which do not depend on the fields of a TokenFields.
KERNEL_OBJECTIVES: dict[str, KernelObjective] = {
    objective.name: objective for objective in (CROSS_ENTROPY, DIVERGENCE, TokenFields(fields=()))
}
