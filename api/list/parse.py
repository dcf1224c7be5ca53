"""Parses a header with libclang."""

import os
import subprocess
import sys

from clang.cindex import Cursor, Diagnostic, Index, TranslationUnit


def parse(header: str, language: str, *options: str) -> Cursor:
    """libclang comes with no headers of its own, so it is given the system compiler's."""
    compiler = os.environ.get("CC", "cc").split()
    probe = subprocess.run([*compiler, "-x", language, "-E", "-v", os.devnull], capture_output=True, text=True)
    folders = probe.stderr.partition("<...> search starts here:")[2].partition("End of search list")[0].split()
    arguments = ["-x", language, "-nostdinc", *options, *(f"-isystem{folder}" for folder in folders)]
    unit = Index.create().parse(header, arguments, options=TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD)
    if errors := [str(each) for each in unit.diagnostics if each.severity >= Diagnostic.Error]:
        sys.exit("\n".join(errors))
    return unit.cursor
