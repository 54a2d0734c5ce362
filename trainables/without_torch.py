"""transformers for configurations and tokenizers alone, which loads much sooner.

Where torch is installed, transformers' configurations import it and its compiler. Where it is not, they give
the same results. So a process that has not needed torch yet gets a copy of transformers that was imported
with torch hidden. The copy is kept out of `sys.modules`, and `import transformers` still gives the whole one.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_QUIET = "TRANSFORMERS_NO_ADVISORY_WARNINGS"  # it would tell the user that torch was not found
_copy: dict[str, ModuleType] = {}


@contextmanager
def light_transformers() -> Iterator[Any]:
    """Yield transformers. What is loaded with it stays usable, but must not be asked for tensors."""
    if "transformers" in sys.modules or "torch" in sys.modules:
        import transformers

        yield transformers
        return
    sys.modules.update(_copy)
    try:
        yield _copy.get("transformers") or _import_without_torch()
    finally:
        names = [name for name in sys.modules if name.partition(".")[0] == "transformers"]
        _copy.update({name: sys.modules.pop(name) for name in names})


def _import_without_torch() -> Any:
    is_quiet = _QUIET in os.environ
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault(_QUIET, "1")
    try:
        import transformers

        transformers.is_torch_available()  # it remembers the answer
    finally:
        del sys.modules["torch"]
        if not is_quiet:
            del os.environ[_QUIET]
    logging.getLogger("transformers").handlers.clear()  # the whole one adds its own
    return transformers
