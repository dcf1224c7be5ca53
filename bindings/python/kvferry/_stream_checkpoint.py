"""Streams a checkpoint in one call."""

from collections.abc import Callable, Iterable

from ._checkpoint import Source, as_checkpoint
from ._context import Context, device_number
from ._memory import context_of
from ._streams import Stream
from ._tensor_stream import TensorStream
from ._upload import Upload
from ._values import items


def stream(
    path: Source,
    device: object = None,
    window_bytes: int = 1 << 30,
    *,
    names: Iterable[str] | Callable[[str], object] | None = None,
    keep_order: bool = False,
    variant: str | None = None,
    dtype: object = None,
    floats_only: bool = False,
    keep_scales: bool = False,
    tier: str | None = None,
    context: Context | None = None,
    stream: Stream = None,
    release_page_cache: bool = False,
    bypass_page_cache: bool = False,
) -> TensorStream:
    """Gives a checkpoint's names and tensors one by one, in storage order, while it reads the next.

    Args:
        names: The tensors to load, or a function that says of a name whether to. The default is all.
        keep_order: Gives them in the order of `names`.
        path, device, variant, dtype, floats_only, keep_scales, tier: As for `load`.
        window_bytes, stream, release_page_cache, bypass_page_cache: As for `Upload.stream`.
    """
    checkpoint = as_checkpoint(path, variant)
    if device is not None and device_number(device) is None:
        device, tier = None, tier or "system"
    with Upload(checkpoint, context=context_of(context, device, tier)) as upload:
        if names is None:
            upload.enqueue_all(dtype, floats_only=floats_only, keep_scales=keep_scales)
        else:
            for name in filter(names, checkpoint) if callable(names) else items(names, "names"):
                upload.enqueue(name, dtype=dtype, floats_only=floats_only, keep_scales=keep_scales)
        return upload.stream(
            window_bytes,
            keep_order=keep_order,
            tier=tier,
            stream=stream,
            release_page_cache=release_page_cache,
            bypass_page_cache=bypass_page_cache,
        )
