"""The settings that a user gives a loader, in the engine's --model-loader-extra-config."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .._errors import InvalidArgumentError
from .settings import refuse_setting, refuse_unknown_keys, size_setting

_KEYS = ("window", "device", "page_cache")
_DEVICES = ("auto", "cuda", "pinned", "cpu")
_PAGE_CACHE = ("keep", "bypass", "release")
_SMALLEST_WINDOW = 1 << 20


@dataclass(frozen=True)
class LoadSettings:
    """A loader's settings, checked.

    Attributes:
        window_bytes: How far the stream reads ahead of the engine.
        device: Where the engine finds each tensor: "auto", "cuda", "pinned" or "cpu".
        page_cache: "keep", "bypass" or "release".
    """

    window_bytes: int = 1 << 30
    device: str = "auto"
    page_cache: str = "keep"


def read_load_settings(given: object, *, engine_keys: Collection[str] = ()) -> LoadSettings:
    """Raises InvalidArgumentError for the first mistake. `engine_keys` are the engine's own, and are let through."""
    usual = LoadSettings()
    try:
        if not isinstance(given, Mapping):
            raise InvalidArgumentError(f'{given!r} is not a JSON object, such as {{"window": "1GiB"}}')
        refuse_unknown_keys(given, _KEYS, engine_keys)
        return LoadSettings(
            window_bytes=_window(given.get("window", usual.window_bytes)),
            device=_one_of(_DEVICES, "device", given.get("device", usual.device)),
            page_cache=_one_of(_PAGE_CACHE, "page_cache", given.get("page_cache", usual.page_cache)),
        )
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"--model-loader-extra-config: {error}") from None


def _window(value: object) -> int:
    size = size_setting("window", value)
    if size < _SMALLEST_WINDOW:
        raise refuse_setting("window", value, 'give it at least "1MiB"')
    return size


def _one_of(choices: tuple[str, ...], key: str, value: object) -> str:
    if value not in choices:
        raise refuse_setting(key, value, "write one of " + ", ".join(f'"{choice}"' for choice in choices))
    return str(value)
