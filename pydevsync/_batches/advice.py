"""The messages that tell a program why its call may be wrong in chunks, and what to do.

A *problem* is a clause that starts in lower case, followed by any sentences of advice. DataParallel
and the pipeline each put their own words before it.
"""

from pydevsync._batches.comparison import Comparison

_MAX_ERROR_LENGTH = 200

_ROWS_INTERACT = (
    "The model relates the rows of a batch to each other, as in-batch negatives and balance losses "
    "do, and a chunk sees only its own. Return the rows from forward, and compute that part "
    "outside the wrapper."
)
_ARGUMENT_INDEXES_ROWS = (
    "An argument points at rows of the whole batch, as a graph's edges do. Pass a list with one "
    "graph for each sample, and join them inside forward."
)
_SIZE_DEPENDS_ON_ROWS = (
    "A size depends on the rows that a chunk gets, as a mask or padding up to the longest row "
    "does. Take that size from a tensor's shape, or from total_length=. If an argument is cut "
    "wrongly, say how with in_dims."
)
_NOT_TRIED = "this call could not be tried on one device"
_HOW_TO_DISABLE = "check=False, or `pydevsync run --no-check`, turns this check off."


def describe_error(error: BaseException) -> str:
    """Return the class of an error and the start of its first line."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line[:_MAX_ERROR_LENGTH]}"


def explain_no_spec_agrees(result: Comparison | Exception, *, better_dim: int | None) -> str:
    """Return the problem of a call for which no split spec is right.

    Args:
        result: How the chunks of the default spec differed from the whole, or what one raised.
        better_dim: Another dimension along which a split was right, if there is one.
    """
    if isinstance(result, Exception):
        symptom = f"a chunk raises {describe_error(result).rstrip('.')}"
        cause = _ARGUMENT_INDEXES_ROWS if isinstance(result, IndexError) else _SIZE_DEPENDS_ON_ROWS
    else:
        path, difference = next(iter(result.differences.items()))
        symptom = f"{path} {difference}"
        cause = _SIZE_DEPENDS_ON_ROWS if path in result.shape_mismatches else _ROWS_INTERACT
    if better_dim is not None:
        cause = (
            f"The batch is along dimension {better_dim}, and what is being cut may be time. Pass "
            f"dim={better_dim} to the wrapper, or use batch_first=True."
        )
    return f"no way of cutting this call gives the one-device result: {symptom}. {cause}"


def explain_wrong_scalars(path: str) -> str:
    """Return the problem of an output that the ``scalars`` argument reduces wrongly."""
    return (
        f"{path} differs from the one-device result, since `scalars` combines it in another way "
        "than the model reduces it. Choose 'mean', 'sum', or a function that counts a chunk's "
        "labels."
    )


def explain_no_reduction_fits(path: str) -> str:
    """Return the problem of an output that is neither a sum nor a mean of the chunks' values."""
    return f"{path} is no sum or mean of its values for parts of the batch. {_ROWS_INTERACT}"


def explain_no_trial(reason: str) -> str:
    """Return the problem of a call on which the trial itself could not run."""
    return f"{_NOT_TRIED} ({reason})."


def data_parallel_warning(problem: str) -> str:
    """Return the warning about a problem from DataParallel, which splits the call all the same."""
    if problem.startswith(_NOT_TRIED):
        problem = (
            f"{problem.removesuffix('.')}, so it is cut by its shapes alone. If those may mislead, "
            "say how to cut it with in_dims and out_dims."
        )
    return f"{problem} {_HOW_TO_DISABLE}"
