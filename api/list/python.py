"""Prints the facts of the Python API, from the kvferry that can be imported."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from typing import Any

import kvferry

Parameter = inspect.Parameter
# No caller relies on these, and some exist only in some releases of Python.
UNLISTED = {"__annotate__", "__annotate_func__", "__class_getitem__", "__del__", "__getnewargs__", "__replace__"}
UNLISTED |= {"__reduce__", "__subclasshook__"}


def type_name(annotation: object) -> str:
    """Spells a type alike in every release of Python, and wherever in the package it is defined."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(\w+\.)+", "", text)


def function_facts(function: Any, name: str) -> Iterator[str]:
    """Parameters' types are left out, since they may widen."""
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    required = [each.name for each in parameters if each.default is each.empty and each.kind not in variadic]
    yield f"{name} requires ({', '.join(required)})"
    if signature.return_annotation not in (signature.empty, None):
        yield f"{name} returns {type_name(signature.return_annotation)}"
    for position, each in enumerate(parameters):
        if each.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes argument {position}, {each.name}"
        if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
            yield f"{name} takes {each.name}="
        if each.default is not each.empty:
            yield f"{name} defaults {each.name} to {each.default!r}"
        if options := re.fullmatch(r"Unpack\[(\w+)\]", str(each.annotation)):
            yield from (f"{name} takes {key}=" for key in function.__globals__[options[1]].__annotations__)
        elif each.kind in variadic:
            yield f"{name} takes {'*' if each.kind is Parameter.VAR_POSITIONAL else '**'}{each.name}"


def class_facts(kind: Any, name: str) -> Iterator[str]:
    for base in kind.__mro__[1:]:
        if base.__name__ in kvferry.__all__ or base.__name__ == "Mapping" or base.__module__ == "builtins":
            yield f"{name} derives from {base.__name__}"
    if issubclass(kind, tuple):
        yield f"{name} has only: {', '.join(kind._fields)}"
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name} is an attribute" for field in dataclasses.fields(kind))
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kvferry")]
    keys = {key for base in ours for key in vars(base)} - UNLISTED
    # Only a load makes a Tensor.
    for key in keys - {"__init__"} if kind is kvferry.Tensor else keys:
        member = getattr(kind, key, None)
        if re.fullmatch(r"[a-z]\w*|__\w+__", key) and (inspect.isfunction(member) or inspect.ismethod(member)):
            yield from function_facts(member, f"{name}.{key}")
        elif not key.startswith("_"):
            yield f"{name}.{key} = {member}" if isinstance(member, int) else f"{name}.{key} is an attribute"


def facts() -> Iterator[str]:
    for name in [*kvferry.__all__, "__version__"]:
        value = getattr(kvferry, name)
        if inspect.isclass(value):
            yield from class_facts(value, name)
        elif callable(value):
            yield from function_facts(value, name)
        else:
            yield f"{name} = {value}" if isinstance(value, int) else f"{name} is a {type(value).__name__}"


if __name__ == "__main__":
    print(*facts(), sep="\n")
