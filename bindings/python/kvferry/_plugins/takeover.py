"""Lets an engine's default loader choose and download the files, and then reads them in its place.

Neither engine has a method that only reads a list of files. Each calls a function of its module for that, in the
middle of a long private method. Replacing the function for one call leaves all the rest to the engine.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._errors import UnsupportedError


@contextlib.contextmanager
def reading_in_place_of(
    module: ModuleType, names: list[str], read: Callable[..., Any], *, model: str, logger: logging.Logger
) -> Iterator[None]:
    """Inside it, `module` finds `read` under each of `names`. Warns if it then calls none of them."""
    for name in names:
        if not hasattr(module, name):
            raise UnsupportedError(
                f"the load format kvferry does not know this version of the engine, which lacks "
                f"{module.__name__}.{name}; use the default format, or a newer kvferry"
            )
    was_called = False

    def noted(*arguments: Any, **options: Any) -> Any:
        nonlocal was_called
        was_called = True
        return read(*arguments, **options)

    own_readers = {name: getattr(module, name) for name in names}
    vars(module).update(dict.fromkeys(names, noted))
    try:
        yield
    finally:
        vars(module).update(own_readers)
    if not was_called:
        logger.warning("kvferry: the engine's own loader reads %r, since kvferry was given no safetensors files", model)


def prefixes_of(model: Any, *kinds: type) -> tuple[str, ...]:
    """The starts of the tensors' names in each of the model's modules of these kinds."""
    return tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, kinds))


def is_unused(source: Any, absent_prefixes: tuple[str, ...], name: str) -> bool:
    """Whether a tensor of either engine's `Source` is another pipeline stage's, or one that the model disowns."""
    if (source.prefix + name).startswith(absent_prefixes):
        return True
    return source.is_unused_weight is not None and bool(source.is_unused_weight(name))
