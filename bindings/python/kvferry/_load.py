"""Loads a checkpoint in one call."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ._arrays import view_of
from ._checkpoint import Source, as_checkpoint
from ._context import Context, device_number
from ._errors import InvalidArgumentError
from ._memory import context_of
from ._scales import scale_to_apply
from ._tensors import Tensors
from ._upload import LoadOptions, Upload
from ._values import instance, items, refuse_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FP8 = ("F8_E4M3", "F8_E5M2")
_WIDE = ("F16", "BF16", "F32")


def load(
    path: Source,
    device: object = None,
    dtype: object = None,
    *,
    floats_only: bool = False,
    keep_scales: bool = False,
    names: Iterable[str] | None = None,
    variant: str | None = None,
    tier: str | None = None,
    context: Context | None = None,
    **options: "Unpack[LoadOptions]",
) -> Tensors:
    """Loads a model's folder, an index, or one or more .safetensors files, and gives a mapping of names to tensors.

    Args:
        device: "cpu", "cuda", "cuda:N" or a torch.device. The default is the context's, or else "cpu".
        dtype: Casts every tensor to a float type, such as "BF16", and refuses tensors of other kinds by name. With
            `floats_only`, those load as stored.
        keep_scales: As `floats_only`, and tensors that are named as scales, such as "input_scale", load as stored too.
        names: The tensors to load. The default is all.
        variant: Which of a folder's variants to read, such as "fp16".
        tier: "pinned" loads into pinned host memory.
        options: Those of `Upload.finish`.
    """
    refuse_options(options, LoadOptions.__annotations__)
    if device is not None and device_number(device) is None:
        device, tier = None, tier or "system"
    with Upload(path, context=context_of(context, device, tier), variant=variant) as upload:
        if names is None:
            upload.enqueue_all(dtype, floats_only=floats_only, keep_scales=keep_scales)
        for name in () if names is None else items(names, "names"):
            upload.enqueue(name, dtype=dtype, floats_only=floats_only, keep_scales=keep_scales)
        return upload.finish(tier=tier, **options)


def load_into(
    path: Source,
    tensors: Mapping[str, Any],
    *,
    variant: str | None = None,
    context: Context | None = None,
    **options: "Unpack[LoadOptions]",
) -> None:
    """Loads tensors into existing arrays, such as a model's `state_dict()`, casting floats to each array's dtype.

    A name that the checkpoint lacks is refused before any write, unless its array is tied to one that is loaded.
    Of tied names that are all stored, the first is loaded. An FP8 weight that is widened is multiplied by the scale
    beside it, unless that is in `tensors` too. `path` and `variant` are as for `load`, and `options` are those of
    `Upload.finish`.
    """
    refuse_options(options, LoadOptions.__annotations__)
    checkpoint = as_checkpoint(path, variant)
    given = instance(tensors, "tensors", Mapping)  # type: ignore[type-abstract]
    views = {name: view_of(array, f"tensors[{name!r}]") for name, array in given.items()}
    memory = {name: (view.pointer, view.dtype, view.shape, view.strides) for name, view in views.items()}
    # Tied names are one array, which the first of them that is stored fills.
    source = {memory[name]: name for name in reversed(views) if name in checkpoint and views[name].reach()}
    gpus = {view.device for view in views.values() if view.device is not None}
    if len(gpus) > 1:
        raise InvalidArgumentError(f"the tensors are on GPUs {sorted(gpus)}; call load_into once for each")
    with Upload(checkpoint, gpus.pop() if gpus else None, context=context) as upload:
        for name, view in views.items():
            if source.get(memory[name], name) == name:
                is_widened = view.dtype in _WIDE and checkpoint[name].dtype in _FP8
                scale = scale_to_apply(name, checkpoint._scales_of(name), views) if is_widened else None
                upload.enqueue(name, into=view, scale=scale)
        upload.finish(**options).close()
