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
        for_run: The options of ``run`` itself.
        for_python: The rest, which is Python's command line.
        python_flags: The letters of Python's options that take no value.
        is_complete: Whether Python has been given something to do.
    """

    for_run: list[str] = dataclasses.field(default_factory=list)
    for_python: list[str] = dataclasses.field(default_factory=list)
    python_flags: set[str] = dataclasses.field(default_factory=set)
    is_complete: bool = False


def split_arguments(words: Sequence[str], run_options_with_value: Collection[str]) -> Arguments:
    """Sort the words. As for Python, all that follows the program's name is the program's."""
    arguments = Arguments()
    remaining = collections.deque(words)
    expects_module = False
    while remaining and _is_option(remaining[0]):
        word = remaining.popleft()
        if word in _LONG_OPTIONS_THAT_PRINT:
            arguments.for_python.append(word)
            arguments.is_complete = True
        elif word == "--check-hash-based-pycs":
            arguments.for_python += [word, *_pop_if_any(remaining)]
        elif word in run_options_with_value:
            arguments.for_run += [word, *_pop_if_any(remaining)]
        elif word.startswith("--") or word == "-h":
            arguments.for_run.append(word)
        else:
            match = _SHORT_OPTIONS.fullmatch(word)
            assert match is not None
            flags, option, value = match.groups()
            arguments.python_flags.update(flags)
            if option == "m" and not value:
                # Options may stand between -m and the module, whose name never starts with a dash.
                expects_module = True
                if flags:
                    arguments.for_python.append(f"-{flags}")
            elif option in ("c", "m"):
                arguments.for_python += [word, *remaining]
                arguments.is_complete = bool(value or remaining)
                return arguments
            elif option and not value:
                arguments.for_python += [word, *_pop_if_any(remaining)]
            else:
                arguments.for_python.append(word)

    _add_program(arguments, list(remaining), is_module=expects_module)
    return arguments


def _add_program(arguments: Arguments, words: list[str], *, is_module: bool) -> None:
    """Add what follows the options: perhaps ``--``, then a script or module and its arguments."""
    has_separator = bool(words) and words[0] == "--"
    program = words[1:] if has_separator else words
    if is_module:
        arguments.for_python += ["-m", *program]
        arguments.is_complete = bool(program)
    else:
        arguments.for_python += words
        if program or arguments.python_flags & _FLAGS_THAT_NEED_NO_PROGRAM:
            arguments.is_complete = True


def _is_option(word: str) -> bool:
    # A lone dash is the program on stdin, and two end the options.
    return word.startswith("-") and word not in ("-", "--")


def _pop_if_any(words: collections.deque[str]) -> list[str]:
    """Remove an option's value. If it is missing, argparse or Python will say so."""
    return [words.popleft()] if words else []
