"""Prints the facts of the command line, from its help. Usage: command.py PROGRAM"""

import re
import subprocess
import sys
from collections.abc import Iterator


def facts(program: str, *words: str) -> Iterator[str]:
    name = " ".join(("kvferry", *words))
    text = subprocess.check_output([program, *words, "-h"], text=True)
    sections = dict(re.findall(r"^(\w+):\s(.*?)(?:\n\n|\Z)", text, re.S | re.M))
    required = re.sub(r"\[[^]]*\]\.*", "", sections["Usage"]).split()[1 + len(words) :]
    yield f"{name} requires ({' '.join(required)})"
    for position, argument in enumerate(re.findall(r"^ +[<[](\w+)", sections.get("Arguments", ""), re.M)):
        yield f"{name} takes argument {position}, {argument}"
    options = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( <\w+>)?(.*)", sections["Options"], re.M)
    for short, long, value, about in options:
        yield from (f"{name} takes {flag}{value and ' VALUE'}" for flag in (short, long) if flag)
        yield from (f"{name} defaults {long} to {each}" for each in re.findall(r"\[default: (\S+)\]", about))
        for choices in re.findall(r"\[possible values: (.*?)\]", about):
            yield from (f"{name} takes {long} {choice}" for choice in choices.split(", "))
    for command in re.findall(r"^  (\S+)", sections.get("Commands", ""), re.M):
        if command != "help":
            yield from facts(program, *words, command)


if __name__ == "__main__":
    print(*facts(sys.argv[1]), sep="\n")
