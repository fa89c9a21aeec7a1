"""From a YAML file and `key=value` overrides to checked settings."""

import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml
from pydantic import ValidationError

from chiscope.configs.atlas import Annotation, Atlas
from chiscope.configs.bundled import configs_of
from chiscope.configs.errors import UserError, first_line
from chiscope.configs.pairs import PairsConfig
from chiscope.configs.rollouts import RolloutsConfig
from chiscope.configs.section import Section
from chiscope.configs.steering import Steering
from chiscope.configs.study import Study
from chiscope.configs.training import Training

Settings = TypeVar("Settings", bound=Section)

MAX_BYTES = 4 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 32
_SHOWN_PROBLEMS = 10
_COMMANDS: dict[str, type[Section]] = {
    "run": Study,
    "rollouts": RolloutsConfig,
    "pairs": PairsConfig,
    "train-sae": Training,
    "steer": Steering,
    "atlas": Atlas,
    "annotate": Annotation,
}
_IN_PUNCTUATION = ("while scanning an alias", "while scanning a double-quoted scalar")


class _Loader(yaml.SafeLoader):
    """Keeps a config within its limits, and reads every key as a name that appears once."""

    yaml_implicit_resolvers = {}

    def __init__(self, source: str | bytes) -> None:
        super().__init__(source)
        self._values = self._depth = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event, before = self.peek_event(), self._values  # type: ignore[no-untyped-call]
        self._depth += 1
        if self._depth > MAX_DEPTH:
            _refuse(f"nested over {MAX_DEPTH} deep, which is the limit", event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):  # one inside its own anchor has no size yet
            self._values += self._sizes.get(node, MAX_VALUES)
        else:
            self._values += 1
            self._sizes[node] = self._values - before
        if self._values > MAX_VALUES:
            _refuse(f"over {MAX_VALUES:,} values with aliases written out, the limit", event)
        return node

    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                _refuse("a key must be a name. Put a value that has braces in quotes", key)
            if key.value in seen:
                _refuse(f"the key {key.value!r} appears twice", key)
            seen.add(key.value)
            if key.value != "<<":
                key.tag = self.DEFAULT_SCALAR_TAG
        return node


# PyYAML's own rules read 1e4 as text, the language `no` as false, and 010 as 8.
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9_]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def _refuse(problem: str, where: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


def load_study(name: str, overrides: Sequence[str] = ()) -> Study:
    """Reads a study file, or a bundled study by its name."""
    return load(Study, "run", name, overrides)


def load(kind: type[Settings], command: str, name: str, overrides: Sequence[str] = ()) -> Settings:
    """Reads a command's config from a file, or a bundled one by its name."""
    one, several = ("study", "studies") if kind is Study else ("config", "configs")
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in (bundled := configs_of(command)):
            raise UserError(
                f"{name}: no such file. The bundled {several} are: {', '.join(bundled)}."
            )
        path = bundled[name]
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{name} is over {MAX_BYTES >> 20} MiB, which is the limit for a {one}.")
    try:
        settings = _parse(path.read_bytes(), name)
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}.") from None
    if not isinstance(settings, dict):
        needed = ", ".join(f"`{k}`" for k, each in kind.model_fields.items() if each.is_required())
        raise UserError(f"{name}: a {one} is a YAML mapping with {needed}.")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not all(key.split(".")) or key.count(".") > MAX_DEPTH:
            raise UserError(f"{override}: write an override as key=value, such as max_tokens=256.")
        settings = _with(settings, key, _value(value, override))
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        if other := _command_that_takes(settings):
            raise UserError(
                f"{name} is for `chiscope {other}`, not `chiscope {command}`."
            ) from None
        problems = error.errors()[:_SHOWN_PROBLEMS]
        raise UserError("\n".join(f"{name}: {_describe(each)}" for each in problems)) from None


def _command_that_takes(settings: dict[str, Any]) -> str | None:
    for command, kind in _COMMANDS.items():
        if settings.keys() <= kind.model_fields.keys():
            with suppress(ValidationError):
                kind.model_validate(settings)
                return command
    return None


def _parse(source: str | bytes, place: str) -> Any:
    try:
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        is_punctuation = error.context in _IN_PUNCTUATION
        hint = " Put a value that has * or \\ in single quotes." if is_punctuation else ""
        raise UserError(f"{place}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError:
        raise UserError(f"{place} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise UserError(f"{place}: {first_line(error)}.") from None


def _value(text: str, override: str) -> Any:
    """The shell has taken the quotes off a glob such as '*.jsonl', so what is no YAML is text."""
    try:
        return _parse(text, override)
    except UserError:
        if text.startswith("{"):
            raise
        return text


def _with(settings: Any, key: str, value: Any) -> dict[str, Any]:
    """A copy with the dotted key set. Sections that a YAML anchor shares are left as they are."""
    section = settings if isinstance(settings, dict) else {}
    # The name of a set or of a field may hold dots itself.
    named = [name for name in section if f"{key}.".startswith(f"{name}.")]
    head = max(named, key=len, default=key.partition(".")[0])
    rest = key[len(head) + 1 :]
    return section | {head: _with(section.get(head), rest, value) if rest else value}


def _describe(problem: Any) -> str:
    place = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))
    if problem["type"] == "missing":
        return f"{place} is required."
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":  # pydantic's own words name a class
        message = "Input should be a mapping of keys"
    if message.startswith("Input should"):
        message = f"{message.removeprefix('Input ')}, not {reprlib.repr(problem['input'])}"
    return (f"{place}: {message}" if place else message) + ("" if message[-1] in ".?" else ".")
