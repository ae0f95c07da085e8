"""Turns YAML text into values, without the surprises of PyYAML and with a limit on aliases.

PyYAML first composes the text into nodes, in which an alias is only a reference. Those are checked
before any value is built from them.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import yaml

from tensor_ir.errors import InputError, shown

# Both count what the file would hold if each alias and merge key were written out.
MAX_VALUES = 2_000_000
MAX_CHARACTERS = 8 * 2**20

_SHOWN_ERROR_CHARACTERS, _SHOWN_NUMBER_CHARACTERS = 200, 60

_OTHER_BOOLEANS = ("yes", "no", "on", "off")
_TAG = "tag:yaml.org,2002:"
# PyYAML lets these escape when a value does not fit its tag, as in `!!bool maybe` or 2001-02-30.
_VALUE_ERRORS = (ValueError, LookupError, AttributeError, ArithmeticError, TypeError)


class _Loader(yaml.SafeLoader):
    """A safe loader that also reads 1e-5 as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)


def parse_yaml(
    text: str, what: str, text_fields: Collection[str] = (), has_only_true_and_false: bool = False
) -> list[Any]:
    """Gives the value of each document in the text that is not empty, or raises InputError.

    All that lies under a document's `text_fields` stays text as it was typed, like 1.10 or 007. With
    `has_only_true_and_false`, so do yes, no, on and off.
    """
    try:
        roots = list(yaml.compose_all(text, _Loader))
        for root in roots:
            _keep_text(root, text_fields)
        checker = _Checker(what, has_only_true_and_false)
        checker.total_size(roots)
        documents = [_Loader("").construct_document(root) for root in roots]
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; put a word with braces in quotes" if "'{'" in str(error.problem) else ""
        raise InputError(f"{what} is not valid YAML: {error.problem}{line}{hint}") from None
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{what} is not valid YAML: it nests too deeply") from None
    except yaml.YAMLError as error:
        cause = str(error)[:_SHOWN_ERROR_CHARACTERS]
        raise InputError(f"{what} is not valid YAML: {cause}") from None
    except _VALUE_ERRORS as error:
        cause = str(error)[:_SHOWN_ERROR_CHARACTERS]
        raise InputError(
            f"{what} is not valid YAML: a value does not fit its type ({cause})"
        ) from None
    return [document for document in documents if document is not None]


def _keep_text(root: yaml.Node, fields: Collection[str]) -> None:
    """Tags as text the scalars that these fields of a document are, or directly hold."""
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode) and key.value in fields:
            parts: list[Any] = [value] if isinstance(value, yaml.ScalarNode) else value.value
            for node in (part[1] if isinstance(part, tuple) else part for part in parts):
                if isinstance(node, yaml.ScalarNode) and (node.value or node is not value):
                    node.tag = _TAG + "str"


class _Checker:
    """Refuses nodes that PyYAML would misread, or that would be too large with aliases written out.

    It visits each node once, however many aliases point to it.
    """

    def __init__(self, what: str, has_only_true_and_false: bool) -> None:
        self._what, self._has_only_true_and_false = what, has_only_true_and_false
        self._sizes: dict[yaml.Node, tuple[int, int] | None] = {}  # None while it is being visited

    def total_size(self, nodes: list[yaml.Node]) -> tuple[int, int]:
        """Counts the values and the characters in these nodes, and raises InputError past a limit."""
        values = characters = 0
        for node in nodes:
            own_values, own_characters = self._size(node)
            values, characters = values + own_values, characters + own_characters
            if values > MAX_VALUES or characters > MAX_CHARACTERS:
                raise self._error(
                    node,
                    f"with its aliases written out, the file is over the limit of {MAX_VALUES:,} "
                    f"values or {MAX_CHARACTERS:,} characters",
                )
        return values, characters

    def _size(self, node: yaml.Node) -> tuple[int, int]:
        """Gives the values and the characters in one node, which it checks on the first visit."""
        if node not in self._sizes:
            self._sizes[node] = None
            if isinstance(node, yaml.ScalarNode):
                self._check_number(node)
                if self._has_only_true_and_false and node.value.lower() in _OTHER_BOOLEANS:
                    node.tag = _TAG + "str"
                self._sizes[node] = 1, len(node.value)
            else:
                parts = self._pairs(node) if isinstance(node, yaml.MappingNode) else node.value
                values, characters = self.total_size(parts)
                self._sizes[node] = 1 + values, characters
        if (size := self._sizes[node]) is None:
            raise self._error(node, "this value contains an alias of itself, so it has no end")
        return size

    def _pairs(self, mapping: yaml.MappingNode) -> list[yaml.Node]:
        """Gives a mapping's keys and values, and retags the value of `name` as text.

        It refuses a key that is given twice, since PyYAML would silently keep the last.
        """
        for place, (key, value) in enumerate(mapping.value):
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(mapping, "a key must be a word, not a list or a mapping")
            is_label = key.value == "name" and isinstance(value, yaml.ScalarNode)
            if is_label and value.tag != _TAG + "null":  # 01, 1e5 and no are all names
                label = yaml.ScalarNode(_TAG + "str", value.value, value.start_mark)
                mapping.value[place] = key, label
        for key, count in Counter(key.value for key, _ in mapping.value).items():
            if count > 1:
                raise self._error(mapping, f"{shown(key)} is given twice")
        return [part for pair in mapping.value for part in pair]

    def _check_number(self, node: yaml.ScalarNode) -> None:
        """Refuses numbers that are not decimal: PyYAML would read 010 as 8, and 1:30 as 90."""
        is_octal = node.tag == _TAG + "int" and re.match(r"[-+]?0[\d_]", node.value)
        if is_octal or (node.tag in (_TAG + "int", _TAG + "float") and ":" in node.value):
            number = node.value[:_SHOWN_NUMBER_CHARACTERS]
            raise self._error(node, f"YAML does not read {number} as a decimal number; rewrite it")

    def _error(self, node: yaml.Node, cause: str) -> InputError:
        return InputError(f"{self._what}, line {node.start_mark.line + 1}: {cause}")
