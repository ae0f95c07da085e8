"""Fills a configuration into the words of a command, as in `-DTILE={TILE}`.

Only a name in braces is a placeholder, so JSON and most inline scripts need no escaping.
`{{name}}` gives `{name}`. A value is put in once, and is never read as a template itself.
"""

import re
from collections.abc import Collection, Mapping

from tensor_ir.errors import InputError, alternatives, shown
from tuner.parameters.effects import shown_value

NAME = r"[^\W\d][\w-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{NAME}\}})\}}|\{{({NAME})\}}")


def names_in(word: str, known: Collection[str]) -> set[str]:
    """Gives the placeholders of a word, and refuses an unknown one. A shell's `${name}` is none."""
    found = {match[2]: match.start() for match in _PLACEHOLDER.finditer(word) if match[2]}
    for name, start in found.items():
        if name not in known and not word[:start].endswith("$"):
            raise InputError(
                f"{shown(word)} uses {{{name}}}, which is no parameter; {alternatives(name, known)}. "
                f"For the braces themselves, write {{{{{name}}}}}"
            )
    return set(found).intersection(known)


def filled(word: str, values: Mapping[str, object]) -> str:
    def value_of(match: re.Match[str]) -> str:
        return match[1] or shown_value(values.get(match[2], match[0]))

    return _PLACEHOLDER.sub(value_of, word)
