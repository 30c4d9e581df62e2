"""Change the values in a YAML file, and leave the rest of its text, comments included, as it is."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dandyroll_engine.files import atomic_write
from dandyroll_policies.files import ConfigError, parse_yaml


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a valid file's fields, then write the changed ones atomically. A mapping's fields cannot be removed."""
    content = path.read_bytes()
    encoding = yaml.reader.Reader(content).encoding or "utf-8"
    text = content.decode(encoding)
    fields = _unshared(parse_yaml(text))
    yield fields
    with suppress(yaml.YAMLError):
        for _ in range(2):  # a change under an anchor reaches its aliases too, and the second round puts those back
            text = _apply(text, _changes(text, yaml.compose(text, _Composer), parse_yaml(text), fields))
        if parse_yaml(text) == fields:
            with atomic_write(path) as file:
                file.write(text.encode(encoding))
            return
    raise ConfigError(f"{path}: its layout is beyond this command, so edit it yourself; nothing was changed")


class _Splice(NamedTuple):
    """Puts `text` in place of the characters from `start` to `end`."""

    start: int
    end: int
    text: str


class _Composer(yaml.SafeLoader):
    """Gives an alias a node of its own, at the place where it is written."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        event: Any = self.get_event()  # type: ignore[no-untyped-call]
        return yaml.ScalarNode("alias", "", event.start_mark, event.end_mark)


def _changes(text: str, node: Any, old: Any, new: Any) -> Iterator[_Splice]:
    """Yield the smallest splices that turn the value written at `node` from `old` into `new`."""
    if old == new:
        return
    if isinstance(node, yaml.MappingNode) and node.value and isinstance(new, dict):
        written = {key.value: (key, value) for key, value in node.value}
        for name, value in new.items():
            if name in written:
                key, child = written[name]
                if _is_block(child) and value == [] != old[name]:  # a block list with no entry would read as null
                    yield _Splice(place := _after(r" *:( *&\S+)?", text, key.end_mark.index), place, " []")
                yield from _changes(text, child, old[name], value)
            elif name not in old or old[name] != value:  # an old field that is not written comes from a `<<` merge
                yield _addition(text, node, _field(name, value, may_span_lines=_is_block(node)))
    elif isinstance(node, yaml.SequenceNode) and _same_entries(old, new):
        for child, before, after in zip(node.value, old, new, strict=True):
            yield from _changes(text, child, before, after)
    elif isinstance(node, yaml.SequenceNode) and node.value and isinstance(new, list) and _spans_lines(node):
        kept = 0
        for child, value in zip(node.value, old, strict=True):
            if new[kept : kept + 1] == [value]:
                kept += 1
            else:
                yield _removal(text, node, child)
        if node.flow_style and new[kept:]:
            last_stays = kept and new[kept - 1] == old[-1]
            yield _Splice(end := _end(node.value[-1]), end, ", " * bool(last_stays) + flow(new[kept:])[1:-1])
        else:
            yield from (_addition(text, node, f"- {flow(value)}") for value in new[kept:])
    else:
        yield _Splice(_after(r"&\S+\s+", text, node.start_mark.index), _end(node), flow(new))  # its anchor stays


def _same_entries(old: list[Any], new: Any) -> bool:
    """Return whether two lists hold mappings with the same fields, so that each can be edited in its place."""
    if not (isinstance(new, list) and all(isinstance(entry, dict) for entry in old + new)):
        return False
    return [entry.keys() for entry in old] == [entry.keys() for entry in new]


def _field(name: str, value: Any, *, may_span_lines: bool) -> str:
    if may_span_lines and isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return f"{flow(name)}:" + "".join(f"\n  - {flow(item)}" for item in value)
    return f"{flow(name)}: {flow(value)}"


def _addition(text: str, collection: Any, entry: str) -> _Splice:
    """Return the splice that writes an entry after the last one of a mapping or a block list."""
    last = collection.value[-1]
    if collection.flow_style:
        return _Splice(end := _end(last[1]), end, f", {entry}")
    first = last[0].start_mark.index if isinstance(last, tuple) else _dash(text, last)
    indent = first - max(text.rfind("\n", 0, first), text.rfind("\ufeff", 0, first)) - 1
    # Comments that are indented further belong to the last entry, and may be fields of it that wait to be turned on.
    end = _after(rf"(\r?\n {{{indent + 1},}}#[^\r\n]*)*", text, _line_end(text, _end(collection)))
    return _Splice(end, end, f"\n{entry}".replace("\n", ("\r\n" if "\r\n" in text else "\n") + " " * indent))


def _removal(text: str, sequence: Any, item: Any) -> _Splice:
    if sequence.flow_style:
        return _Splice(item.start_mark.index, _after(r"\s*, *", text, _end(item)), "")
    line_break = text.rindex("\n", 0, _dash(text, item))
    return _Splice(line_break - (text[line_break - 1] == "\r"), _line_end(text, _end(item)), "")


def _is_block(node: Any) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _spans_lines(node: Any) -> bool:
    return _is_block(node) or node.start_mark.line != node.end_mark.line


def _end(node: Any) -> int:
    """Return where the node's last value ends. PyYAML ends a block after the comments that follow it."""
    if not _is_block(node):
        return int(node.end_mark.index)
    last = node.value[-1]
    return _end(last[1] if isinstance(last, tuple) else last)


def _dash(text: str, item: Any) -> int:
    return text.rindex("-", 0, item.start_mark.index)


def _line_end(text: str, index: int) -> int:
    return _after(r"[^\r\n]*", text, index)


def _after(pattern: str, text: str, index: int) -> int:
    """Return the index after `pattern` if it matches at `index`, and else `index`."""
    match = re.compile(pattern).match(text, index)
    return match.end() if match else index


def flow(value: Any) -> str:
    """Write a value as YAML on one line."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**30).strip()[1:-1]


def _apply(text: str, splices: Iterator[_Splice]) -> str:
    edited, position = "", 0
    for start, end, replacement in sorted(splices, key=lambda splice: splice[:2]):
        edited += text[position:start] + replacement
        position = max(position, end)
    return edited + text[position:]


def _unshared(value: Any) -> Any:
    """Copy a document so that an alias and its anchor are separate objects."""
    if isinstance(value, dict):
        return {name: _unshared(part) for name, part in value.items()}
    return [_unshared(part) for part in value] if isinstance(value, list) else value
