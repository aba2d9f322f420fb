"""Reads a keys file. An error gives its line and quotes nothing, since people paste keys into the wrong places."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from baton.rpc.keys import Key, Tenant


class KeysFileError(Exception):
    pass


def read_keys(content: bytes) -> tuple[dict[str, Tenant], dict[str, Key]]:
    """Returns the tenants by name, and the keys by hash."""
    # The schema needs pydantic, which a base install lacks, and the command line imports this module too.
    from baton.rpc.keys_schema import KeysSchemaError, validate_keys

    try:
        root = yaml.compose(content, yaml.BaseLoader)
        document = _TextConstructor().construct_document(root) if root else {}
    except (yaml.YAMLError, RecursionError) as error:
        raise KeysFileError(f"it is not YAML: {describe_yaml_error(error)}") from None
    try:
        return validate_keys(document)
    except KeysSchemaError as error:
        if not root:
            raise KeysFileError(error.problem) from None
        raise _error_at(_find_node(root, error.location, error.in_name), error.problem) from None


def describe_yaml_error(error: Exception) -> str:
    """Describes a parser's error without the excerpt and the names that it would quote."""
    if isinstance(error, yaml.reader.ReaderError):
        return "it is not text in UTF-8, or in UTF-16 with a byte order mark"
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem and error.problem_mark):
        return "it has a value that cannot be read"
    problem = re.sub(r"""(alias|tag|handle) ['"].*""", r"\1", error.problem)
    return f"{problem}, at line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}"


class _TextConstructor(yaml.constructor.BaseConstructor):
    """Leaves scalars as text, so that a key named 007 keeps its name, and refuses the repeats that PyYAML drops."""

    def construct_scalar(self, node: ScalarNode | MappingNode) -> str:
        return str(node.value).strip()

    def construct_mapping(self, node: MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping: dict[Hashable, Any] = {}
        for name_node, value_node in node.value:
            name = _name_of(name_node)
            if name in mapping:
                raise _error_at(name_node, "this name comes twice in one mapping")
            mapping[name] = self.construct_object(value_node, deep)
        return mapping


def _name_of(node: Node) -> str:
    """A list or a mapping in a name's place reads as the empty name, which the schema allows nowhere."""
    return node.value.strip() if isinstance(node, ScalarNode) else ""


def _find_node(root: Node, location: Sequence[str | int], in_name: bool) -> Node:
    """Returns the node at a location, or its name's node. If it is missing, returns the nearest one around it."""
    name_node = node = root
    for step in location:
        if isinstance(node, SequenceNode) and isinstance(step, int):
            node = node.value[step]
        elif isinstance(node, MappingNode):
            entries = {_name_of(name): (name, value) for name, value in node.value}
            name_node, node = entries.get(str(step), (name_node, node))
    return name_node if in_name else node


def _error_at(node: Node, problem: str) -> KeysFileError:
    return KeysFileError(f"line {node.start_mark.line + 1}: {problem}")
