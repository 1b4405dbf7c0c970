"""What a trial says to a program that cannot be right on several devices."""

from pydevsync._batches.evidence import Evidence

_RELATES_ROWS = (
    "The model relates the rows of a batch to each other, as in-batch negatives and balance losses "
    "do, and a chunk sees only its own. Return the rows from forward, and compute that part "
    "outside the wrapper."
)
_INDEXES_ROWS = (
    "An argument points at rows of the whole batch, as a graph's edges do. Pass a list with one "
    "graph for each sample, and join them inside forward."
)
_SIZED_BY_BATCH = (
    "A size depends on the rows that a chunk gets, as a mask or padding up to the longest row "
    "does. Take that size from a tensor's shape, or from total_length=. If an argument is cut "
    "wrongly, say how with in_dims."
)
_NOT_TRIED = "this call could not be tried on one device"
_WAY_OUT = "check=False, or `pydevsync run --no-check`, turns this check off."


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def for_no_reading(found: Evidence | Exception, *, better_dim: int | None) -> str:
    """Explain what the default reading gave, where no other is right either."""
    if isinstance(found, Exception):
        symptom = f"a chunk raises {describe_error(found).rstrip('.')}"
        cause = _INDEXES_ROWS if isinstance(found, IndexError) else _SIZED_BY_BATCH
    else:
        path, difference = next(iter(found.differences.items()))
        symptom = f"{path} {difference}"
        cause = _SIZED_BY_BATCH if path in found.misshapen else _RELATES_ROWS
    if better_dim is not None:
        cause = (
            f"The batch is along dimension {better_dim}, and what is being cut may be time. Pass "
            f"dim={better_dim} to the wrapper, or use batch_first=True."
        )
    return f"no way of cutting this call gives the one-device result: {symptom}. {cause}"


def for_scalars(path: str) -> str:
    return (
        f"{path} differs from the one-device result, since `scalars` combines it in another way "
        "than the model reduces it. Choose 'mean', 'sum', or a function that counts a chunk's "
        "labels."
    )


def for_no_merge(path: str) -> str:
    return f"{path} is no sum or mean of its values for parts of the batch. {_RELATES_ROWS}"


def for_no_trial(reason: str) -> str:
    return f"{_NOT_TRIED} ({reason})."


def warning_for(problem: str) -> str:
    """Return what DataParallel says about one of the problems above."""
    if problem.startswith(_NOT_TRIED):
        problem = (
            f"{problem.removesuffix('.')}, so it is cut by its shapes alone. If those may mislead, "
            "say how to cut it with in_dims and out_dims."
        )
    return f"{problem} {_WAY_OUT}"
