"""The private names of torch that we use, each with its purpose and what happens without it.

No other code may use one, and a test holds that. The exception is ``pydevsync.testing``, which is
built against one torch. ``table.py`` has the machinery, and each other file the names of one topic.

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
    devices,
    distributed,
    handles,
    modes,
    modules,
    operators,
    stand_ins,
    tensors,
    tracing,
)
from pydevsync._torch_private import table as table
from pydevsync._torch_private.table import Feature as Feature
from pydevsync._torch_private.table import supports as supports

_TOPICS = (
    autograd,
    data,
    devices,
    distributed,
    handles,
    modes,
    modules,
    operators,
    stand_ins,
    tensors,
    tracing,
)

# A type checker sees the functions themselves. At run time each is looked up at its first use.
if TYPE_CHECKING:
    from pydevsync._torch_private.autograd import *  # noqa: F403
    from pydevsync._torch_private.data import *  # noqa: F403
    from pydevsync._torch_private.devices import *  # noqa: F403
    from pydevsync._torch_private.distributed import *  # noqa: F403
    from pydevsync._torch_private.handles import *  # noqa: F403
    from pydevsync._torch_private.modes import *  # noqa: F403
    from pydevsync._torch_private.modules import *  # noqa: F403
    from pydevsync._torch_private.operators import *  # noqa: F403
    from pydevsync._torch_private.stand_ins import *  # noqa: F403
    from pydevsync._torch_private.tensors import *  # noqa: F403
    from pydevsync._torch_private.tracing import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Find a name in the topics, and bind it here so that this runs once for each."""
        for topic in _TOPICS:
            if name in vars(topic) and not name.startswith("_"):
                resolved = table.resolve(vars(topic)[name])
                globals()[name] = resolved
                return resolved
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
