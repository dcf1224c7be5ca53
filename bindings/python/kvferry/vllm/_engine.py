"""What the connector takes from the engine around it: its log, and the objects that vLLM does not hand over."""

import inspect
import time
from typing import Any

from vllm.logger import init_logger

from .._errors import Error, UnsupportedError

# The method that each worker is given, by which the scheduler calls its `Rank`.
CALL_RANK = "kvferry_call_rank"

# vLLM shows only the loggers under its own name.
logger = init_logger("vllm.kvferry")
_quiet_until: dict[tuple[str, type], float] = {}


def calling(kind: type) -> Any:
    """The nearest object of this class that has a method on the call stack.

    A connector is given neither the model nor a way to call its workers, but is made by the objects that have them.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
        frame = frame.f_back
    raise UnsupportedError(f"KvferryConnector must be made by vLLM's {kind.__name__}; start it through `vllm serve`")


def warn_of(what: str, error: Error) -> None:
    """Logs a failure that costs only a recomputation. One kind of them makes a line a minute."""
    now, kind = time.monotonic(), (what, type(error))
    if now >= _quiet_until.get(kind, now):
        _quiet_until[kind] = now + 60
        logger.warning("kvferry: %s: %s", what, error)
