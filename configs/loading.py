"""From a YAML file and `key=value` overrides to a checked study."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from chiscope.configs.bundled import STUDIES
from chiscope.configs.errors import UserError, first_line
from chiscope.configs.study import Study


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which PyYAML would let replace the first without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value!r} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e4 as a string.
_Loader.add_implicit_resolver(  # type: ignore[no-untyped-call]
    "tag:yaml.org,2002:float", re.compile(r"^\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789")
)


def load_study(name: str, overrides: Sequence[str] = ()) -> Study:
    """Reads a study file, or a bundled study by its name."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in STUDIES:
            raise UserError(f"{name}: no such file. The bundled studies are: {', '.join(STUDIES)}.")
        path = STUDIES[name]
    settings = _parse(path.read_bytes(), name)
    if not isinstance(settings, dict):
        raise UserError(f"{name}: a study is a YAML mapping with `output`, `sae` and `sets`.")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not key or not equals:
            raise UserError(f"{override}: write an override as key=value, such as max_tokens=256.")
        settings = _with(settings, key, _parse(value, override))
    try:
        return Study.model_validate(settings)
    except ValidationError as error:
        problems = (f"{name}: {_describe(problem)}" for problem in error.errors())
        raise UserError("\n".join(problems)) from None


def _parse(source: str | bytes, place: str) -> Any:
    try:
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{place}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{place}: {first_line(error)}.") from None


def _with(settings: Any, key: str, value: Any) -> dict[str, Any]:
    """A copy with the dotted key set. Sections that a YAML anchor shares are left as they are."""
    section = {str(k): v for k, v in settings.items()} if isinstance(settings, dict) else {}
    # A set's name may hold dots itself.
    named = [name for name in section if f"{key}.".startswith(f"{name}.")]
    head = max(named, key=len, default=key.partition(".")[0])
    rest = key[len(head) + 1 :]
    if rest and head == "where":
        return section | {head: {**section.get(head, {}), rest: value}}
    return section | {head: _with(section.get(head), rest, value) if rest else value}


def _describe(problem: Any) -> str:
    place = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))
    if problem["type"] == "missing":
        return f"{place} is required."
    message = problem["msg"].removeprefix("Value error, ")
    if message.startswith("Input should"):
        message = f"{message.removeprefix('Input ')}, not {problem['input']!r}"
    return (f"{place}: {message}" if place else message) + ("" if message[-1] in ".?" else ".")
