"""Reading a YAML settings file. Values stay text: each setting's own type parses them, and not YAML's rules."""

import contextlib
import json
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from steadylm.config.known_options import SECTIONS, find_option, normalize_name, option_type
from steadylm.config.settings import NAMED_PATHS
from steadylm.config.sources import RawSetting, SettingSource
from steadylm.config.trtllm_compat import NULL_MEANS
from steadylm.config.vllm_compat import LORA_MODULES, extra_names_notice
from steadylm.system.errors import SetupError
from steadylm.system.text import decode_text

_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_CURLY_QUOTES = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")


def yaml_source(path: Path) -> SettingSource:
    return _read_source(lambda: _read_file(path), path)


def parsed_yaml_source(document: object, name: str) -> SettingSource:
    """Settings that are part of another, already parsed file. Line numbers count from their first key."""
    return _read_source(lambda: yaml.safe_dump(document, sort_keys=False), Path(name))


def _read_source(get_text: Callable[[], str], path: Path) -> SettingSource:
    source = SettingSource("file")
    try:
        root = _parse(get_text(), path)
        if root is not None:
            _SettingsDocument(root, path, source).read()
    except SetupError as error:
        source.refusals.append(str(error))
    except RecursionError:
        source.refusals.append(f"{path} is nested too deeply.")
    return source


def _read_file(path: Path) -> str:
    """Read the file and repair what editors and shells do to it. Released versions accept all of these files."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    # Undecodable bytes are harmless in a comment, so they are refused only in keys and values.
    text = re.sub(r"\r+\n|\r", "\n", decode_text(data, "replace"))
    text = text.replace("\ufeff", "").rstrip("\x1a\0")  # byte order marks of joined files; end-of-file padding
    return _repair_indentation(text)


def _repair_indentation(text: str) -> str:
    """Dedent text copied from a web page, and make its no-break spaces plain, except inside quoted values."""
    repaired = textwrap.dedent(re.sub("(?m)^[ \xa0]+|(?<=:)\xa0", lambda spaces: " " * len(spaces[0]), text))
    if "\xa0" not in text:
        return repaired
    # Only the repaired text can be scanned for quoted values. Those are then copied back from the original.
    line_pairs = zip(text.split("\n"), repaired.split("\n"), strict=True)
    original = "\n".join(old[len(old) - len(new) :] for old, new in line_pairs)
    with contextlib.suppress(yaml.YAMLError):  # `_parse` reports it
        for token in yaml.scan(repaired, yaml.SafeLoader):
            if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
                assert token.start_mark is not None  # the scanner marks every token
                assert token.end_mark is not None
                start, end = token.start_mark.index, token.end_mark.index
                repaired = repaired[:start] + original[start:end] + repaired[end:]
    return repaired


def _parse(text: str, path: Path) -> yaml.Node | None:
    try:
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(node)]
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SetupError(f"{path}, line {line}, has a control character; save the file as plain text.") from None
    except yaml.MarkedYAMLError as error:
        raise SetupError(_syntax_error(error, text, path)) from None
    if len(documents) > 1:
        raise SetupError(f"{_location(path, documents[1])}, starts a second document; remove the `---` before it.")
    return documents[0] if documents else None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    for mark in marks:
        if text.startswith("\t", mark.index):
            return f"{path}, line {mark.line + 1}, has a tab; use spaces."
        if text.startswith("```", mark.index):
            return f"{path}, line {mark.line + 1}, is a Markdown fence; remove it."
    context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"{path}, line {marks[0].line + 1}, is not valid YAML: {error.problem}{context}."


class _SettingsDocument:
    def __init__(self, root: yaml.Node, path: Path, source: SettingSource) -> None:
        self._root, self._path, self._source = root, path, source
        self._reference_counts: Counter[yaml.Node] = Counter()

    def read(self) -> None:
        if not isinstance(self._root, yaml.MappingNode):
            raise SetupError(f"{_location(self._path, self._root)}, must be of the form `key: value`.")
        self._check_duplicate_keys(self._root, "")
        self._source.given += self._flatten(self._root, "")

    def _check_duplicate_keys(self, node: yaml.Node, prefix: str) -> None:
        """Also counts each node's references. It runs before `<<` merges, which repeat keys on purpose."""
        self._reference_counts[node] += 1
        if self._reference_counts[node] > 1:
            return
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self._check_duplicate_keys(item, prefix)
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                name, line = prefix + _node_text(key), key.start_mark.line + 1
                if name in lines and name != f"{prefix}<<":
                    self._source.refusals.append(
                        f"{name} is set twice in {self._path}, on line {lines[name]} and on line {line}."
                    )
                lines[name] = line
                self._check_duplicate_keys(value, f"{name}.")

    def _flatten(self, mapping: yaml.MappingNode, prefix: str) -> Iterator[RawSetting]:
        try:
            yaml.constructor.SafeConstructor().flatten_mapping(mapping)
        except yaml.MarkedYAMLError:
            raise SetupError(
                f"{_location(self._path, mapping)}: `<<` must name a mapping, or a list of them."
            ) from None
        for key, value in {_node_text(key): (key, value) for key, value in mapping.value}.values():
            name = prefix + _node_text(key)
            value = self._as_scalar(find_option(name), value)
            if isinstance(value, yaml.MappingNode):
                if normalize_name(name) in SECTIONS:
                    yield from self._flatten(value, f"{name}.")
                    continue
                if not prefix and self._reference_counts[value] > 1 and not find_option(name):
                    continue  # the key is only there to hold an anchor
            text = "" if _is_null(value) else _node_text(value)
            location = _location(self._path, key)
            if _is_null(value) and value.value and normalize_name(name) in NULL_MEANS:  # an explicit null
                yield RawSetting(*NULL_MEANS[normalize_name(name)], name, location)
            elif _UNDECODED in name + text:
                self._source.refusals.append(f"{location}, is neither UTF-8 nor UTF-16; save the file as UTF-8.")
            elif _CURLY_QUOTES.fullmatch(text) and not getattr(value, "style", None):
                self._source.refusals.append(f"{location}, has curly quotes; use straight ones.")
            else:
                yield RawSetting(name, text, name, location, isinstance(value, yaml.ScalarNode))

    def _as_scalar(self, option: str | None, node: yaml.Node) -> yaml.Node:
        """A few options have one value, but may be written as a list or a mapping."""
        if option and option_type(option) in (NAMED_PATHS, LORA_MODULES):
            return _as_named_paths(node)
        items: list[yaml.Node] = node.value if isinstance(node, yaml.SequenceNode) else []
        if option == "served_model_name" and len(items) > 1:
            self._source.notices.append(extra_names_notice([_node_text(item) for item in items]))
            return items[0]
        return items[0] if option in ("served_model_name", "api_key") and len(items) == 1 else node


def _as_named_paths(node: yaml.Node) -> yaml.Node:
    """Turn a mapping of names to paths, or a list of adapters, into the shell-quoted text that a flag would give."""
    if isinstance(node, yaml.MappingNode):
        words = [f"{_node_text(name)}={'' if _is_null(path) else _node_text(path)}" for name, path in node.value]
    elif isinstance(node, yaml.SequenceNode):
        words = [_as_json(item) if isinstance(item, yaml.MappingNode) else _node_text(item) for item in node.value]
    else:
        return node
    return yaml.ScalarNode("tag:yaml.org,2002:str", shlex.join(words))


def _as_json(mapping: yaml.MappingNode) -> str:
    return json.dumps({_node_text(key): "" if _is_null(value) else _node_text(value) for key, value in mapping.value})


def _node_text(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return f"[{', '.join(item.value for item in node.value)}]"
    return "[...]" if isinstance(node, yaml.SequenceNode) else "{...}"


def _location(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
