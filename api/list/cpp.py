"""Prints the facts of the C++ API, with exceptions and without. Usage: cpp.py HEADER"""

import re
import sys
from collections.abc import Iterator

from clang.cindex import AccessSpecifier, Cursor, CursorKind
from parse import parse

CLASSES = {
    CursorKind.CLASS_DECL,
    CursorKind.STRUCT_DECL,
    CursorKind.CLASS_TEMPLATE,
    CursorKind.CLASS_TEMPLATE_PARTIAL_SPECIALIZATION,
}
FUNCTIONS = {
    CursorKind.FUNCTION_DECL,
    CursorKind.FUNCTION_TEMPLATE,
    CursorKind.CXX_METHOD,
    CursorKind.CONSTRUCTOR,
    CursorKind.CONVERSION_FUNCTION,
}


def initializer(cursor: Cursor) -> str:
    return " ".join(token.spelling for token in cursor.get_tokens()).partition(" = ")[2].replace(" ", "")


def function_facts(function: Cursor, name: str) -> Iterator[str]:
    """One fact for each number of arguments that it takes, so that a new default argument is an addition."""
    parameters = [child for child in function.get_children() if child.kind == CursorKind.PARM_DECL]
    types, defaults = [each.type.spelling for each in parameters], [initializer(each) for each in parameters]
    suffix = re.search(r"\)( const)?( &&?)?( noexcept)?$", function.type.spelling)
    marks = {
        "static": function.is_static_method(),
        "explicit": function.is_explicit_method(),
        "deleted": function.is_deleted_method(),
    }
    tail = f"{suffix[0] if suffix else ')'} -> {function.result_type.spelling}"
    tail += "".join(f", {mark}" for mark, applies in marks.items() if applies)
    for count in range(defaults.count(""), len(types) + 1):
        yield f"{name}({', '.join(types[:count])}{tail}"
    for count, default in enumerate(defaults):
        if default:
            yield f"{name}({', '.join([*types[:count], '...'])}) defaults to {default}"


def facts(scope: Cursor, prefix: str) -> Iterator[str]:
    fields = 0
    for cursor in scope.get_children():
        kind, name = cursor.kind, prefix + cursor.spelling
        if cursor.access_specifier in (AccessSpecifier.PRIVATE, AccessSpecifier.PROTECTED):
            continue
        if kind == CursorKind.NAMESPACE:
            yield from facts(cursor, prefix if cursor.spelling in ("throwing", "returning") else f"{name}::")
        elif prefix == "detail::" and cursor.spelling != "Handle":
            continue
        elif kind in CLASSES:
            name = prefix + cursor.displayname
            yield f"{name} is a class"
            yield from facts(cursor, f"{name}::")
        elif kind == CursorKind.CXX_BASE_SPECIFIER:
            yield f"{prefix[:-2]} derives from {cursor.type.spelling}"
        elif kind in FUNCTIONS:
            yield from function_facts(cursor, name)
        elif kind == CursorKind.FIELD_DECL:
            # Callers list the fields in order.
            default = initializer(cursor)
            yield f"{name} is field {fields}, {cursor.type.spelling}{default and ' = '}{default}"
            fields += 1
        elif kind == CursorKind.ENUM_DECL:
            yield f"{name} is an enum of {cursor.enum_type.spelling}"
            values = (each for each in cursor.get_children() if each.kind == CursorKind.ENUM_CONSTANT_DECL)
            yield from (f"{name}::{each.spelling} = {each.enum_value}" for each in values)
        elif kind == CursorKind.VAR_DECL:
            yield f"{name} is {cursor.type.spelling} = {initializer(cursor)}"
        elif kind in (CursorKind.TYPE_ALIAS_DECL, CursorKind.TYPE_ALIAS_TEMPLATE_DECL, CursorKind.USING_DECLARATION):
            yield f"{name}: {' '.join(token.spelling for token in cursor.get_tokens())}"


if __name__ == "__main__":
    for options in ([], ["-DKVFERRY_NO_EXCEPTIONS"]):
        for namespace in parse(sys.argv[1], "c++", "-std=c++17", *options).get_children():
            if namespace.kind == CursorKind.NAMESPACE and namespace.spelling == "kvferry":
                for fact in facts(namespace, ""):
                    print(fact)
