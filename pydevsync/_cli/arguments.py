"""Tells apart the options of ``pydevsync run``, those of Python, and the program's arguments."""

import collections
import dataclasses
import re
from collections.abc import Collection, Sequence

# Python lets options of one letter share a dash. The first that takes a value ends the group, and
# its value is the rest of the word, or else the next word.
_SHORT_OPTIONS = re.compile(r"-(?P<flags>[^cmWX]*)(?P<option>[cmWX]?)(?P<value>.*)", re.DOTALL)
_LONG_OPTIONS_THAT_PRINT = ("--version", "--help-env", "--help-xoptions", "--help-all")
_FLAGS_THAT_NEED_NO_PROGRAM = {"V", "?", "h", "i"}


@dataclasses.dataclass
class Arguments:
    """Holds the words after ``pydevsync run``.

    Attributes:
        own: The options of ``run``.
        python: The rest, which is Python's command line.
        flags: The letters of Python's options that take no value.
        is_complete: Whether Python has been given something to do.
    """

    own: list[str] = dataclasses.field(default_factory=list)
    python: list[str] = dataclasses.field(default_factory=list)
    flags: set[str] = dataclasses.field(default_factory=set)
    is_complete: bool = False


def split_arguments(words: Sequence[str], own_with_value: Collection[str]) -> Arguments:
    """Sort the words. As for Python, all that follows the program's name is the program's.

    Args:
        own_with_value: The options of ``run`` that are followed by a value.
    """
    arguments = Arguments()
    rest = collections.deque(words)
    wants_module = False
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.popleft()
        if word in _LONG_OPTIONS_THAT_PRINT:
            arguments.python.append(word)
            arguments.is_complete = True
        elif word == "--check-hash-based-pycs":
            arguments.python += [word, *_take_value(rest)]
        elif word in own_with_value:
            arguments.own += [word, *_take_value(rest)]
        elif word.startswith("--") or word == "-h":
            arguments.own.append(word)
        else:
            parts = _SHORT_OPTIONS.fullmatch(word)
            assert parts is not None
            flags, option, value = parts.groups()
            arguments.flags.update(flags)
            if option == "m" and not value:
                # Options may stand between -m and the module, whose name never starts with a dash.
                wants_module = True
                if flags:
                    arguments.python.append(f"-{flags}")
                continue
            if option in ("c", "m"):
                arguments.python += [word, *rest]
                arguments.is_complete = bool(value or rest)
                return arguments
            arguments.python.append(word)
            if option and not value:
                arguments.python += _take_value(rest)

    separator = _take_value(rest) if rest and rest[0] == "--" else []
    if wants_module:
        arguments.python += ["-m", *rest]
        arguments.is_complete = bool(rest)
    else:
        arguments.python += [*separator, *rest]
        if rest or arguments.flags & _FLAGS_THAT_NEED_NO_PROGRAM:
            arguments.is_complete = True
    return arguments


def _take_value(rest: collections.deque[str]) -> list[str]:
    return [rest.popleft()] if rest else []
