"""Every use of a private name of torch, with its purpose and what happens if torch drops it.

To add a name, write a function in the file of its topic, and declare above it what it uses::

    @uses("torch._C._is_tracing", fallback=always(True), effect="Torch's operations are used.")
    @uses("torch._C._current_graph_task_id", disables=Feature.INPLACE_LOSS)

The first form takes a plain route without the name. With the second, a call raises an error that
names torch's version; ask ``supports(feature)`` first to leave the feature out with a warning. The
first line of the function's docstring is the purpose. Write ``torch.nn.Module()._modules`` for a
name that only instances have, and use ``attribute_name`` for one that is needed as a string. Then
run ``python -m pydevsync._torch_private > docs/torch_names.md``.

Call the function as ``_torch_private.function(...)``, here too. The first such lookup checks the
names, and binds the function or its fallback to this module, so later calls pay for no check.
"""

from typing import TYPE_CHECKING

from pydevsync._torch_private import (
    autograd,
    data,
    distributed,
    handles,
    modes,
    modules,
    stand_ins,
    tensors,
    tracing,
)
from pydevsync._torch_private import table as table
from pydevsync._torch_private.table import Feature as Feature
from pydevsync._torch_private.table import supports as supports

_TOPICS = (autograd, data, distributed, handles, modes, modules, stand_ins, tensors, tracing)

if TYPE_CHECKING:
    from pydevsync._torch_private.autograd import *  # noqa: F403
    from pydevsync._torch_private.data import *  # noqa: F403
    from pydevsync._torch_private.distributed import *  # noqa: F403
    from pydevsync._torch_private.handles import *  # noqa: F403
    from pydevsync._torch_private.modes import *  # noqa: F403
    from pydevsync._torch_private.modules import *  # noqa: F403
    from pydevsync._torch_private.stand_ins import *  # noqa: F403
    from pydevsync._torch_private.tensors import *  # noqa: F403
    from pydevsync._torch_private.tracing import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        for topic in _TOPICS:
            if name in vars(topic) and not name.startswith("_"):
                globals()[name] = table.resolve(vars(topic)[name])
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
