"""Teaches SGLang the load format "kvferry". It lies outside kvferry.sglang, whose import refuses other versions."""

from typing import Any

LOAD_FORMAT = "kvferry"


def register() -> None:
    """Runs in every SGLang that has kvferry installed, so it checks nothing until the loader is asked for."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_load_format_choices

    HookRegistry.register("sglang.srt.configs.load_config.LoadConfig.__post_init__", _name_to_class, HookType.BEFORE)
    add_load_format_choices([LOAD_FORMAT])


def _name_to_class(load_config: Any) -> None:
    """SGLang's names are a closed list, but it takes a class. The server's options keep the name, which fits JSON."""
    if isinstance(load_config.load_format, str) and load_config.load_format.lower() == LOAD_FORMAT:
        from ..sglang import KvferryLoader

        load_config.load_format = KvferryLoader
