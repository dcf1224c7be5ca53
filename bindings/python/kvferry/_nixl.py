"""Asks this interpreter where its NIXL wheel is. Importing NIXL to find out would load PyTorch."""

import importlib.util
import os
import sys

PACKAGES = ("nixl_cu12", "nixl_cu13")


def wheel_library() -> bytes | None:
    """The path of the libnixl_capi.so that belongs to the NIXL which `import` would find, if there is one."""
    # One that is imported already comes first, so that the process does not load two.
    for package in sorted(PACKAGES, key=lambda name: name not in sys.modules):
        for folder in _folders_of(package):
            library = os.path.join(os.path.dirname(folder), f".{package}.mesonpy.libs", "libnixl_capi.so")
            if os.path.isfile(library):
                return os.fsencode(os.path.abspath(library))
    return None


def _folders_of(package: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # An import hook forbids it, or something else stands in for it in sys.modules.
        return []
    if spec is None or spec.submodule_search_locations is None:
        return []
    return list(spec.submodule_search_locations)
