"""The mathematics of a row: what a loss computes from logits, wherever they come from."""

from pydevsync._loss.objectives.cross_entropy import CrossEntropy
from pydevsync._loss.objectives.divergence import Divergence
from pydevsync._loss.objectives.objective import Objective, Outputs
from pydevsync._loss.objectives.token_statistics import TokenFields

__all__ = ["CROSS_ENTROPY", "DIVERGENCE", "OBJECTIVES", "Objective", "Outputs", "TokenFields"]

CROSS_ENTROPY = CrossEntropy()
DIVERGENCE = Divergence()

# By the names that operators take. Those run only the kernels, which serve every choice of fields.
OBJECTIVES: dict[str, Objective] = {
    objective.name: objective for objective in (CROSS_ENTROPY, DIVERGENCE, TokenFields(()))
}
