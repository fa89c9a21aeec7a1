"""Writes docs/reference.md from the study schema: `make docs`."""

import json
from collections.abc import Iterator
from typing import Any

from chiscope.configs.study import Study

Schema = dict[str, Any]

_HEAD = """# Study reference

Every key of a [study](studies.md). `make docs` writes this page from the schema. Wherever a list is
taken, one value will do.
"""
_TITLES = {
    "CorpusSet": "A corpus set",
    "MixSet": "A mix",
    "Source": "A source of a mix",
    "RolloutSet": "A rollout set",
    "ShardSet": "A set of stored shards",
    "TrueContinuations": "True continuations",
    "LanguageModel": "A language model",
}
_WORDS = {"string": "text", "boolean": "true or false", "object": "mapping", "null": "`null`"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def reference() -> str:
    schema = Study.model_json_schema()
    sections, order = schema["$defs"] | {"Study": schema}, ["Study"]
    for name in order:  # it grows, by the sections that each refers to
        order += [each for each in dict.fromkeys(_links(sections[name])) if each not in order]
    shared = sections["LanguageModel"]["properties"]
    sections["Naming"]["description"] += f" It also has the keys of {_link('LanguageModel')}."
    own = sections["Naming"]["properties"]
    sections["Naming"]["properties"] = {key: own[key] for key in own if key not in shared}
    return "\n".join([_HEAD, *(_section(name, sections[name]) for name in order)])


def _section(name: str, schema: Schema) -> str:
    lines = [f"## {_TITLES.get(name, name)}", "", schema["description"], ""]
    lines += ["| key | takes | default | meaning |", "| --- | --- | --- | --- |"]
    for key, each in schema["properties"].items():
        default = "required" if key in schema.get("required", ()) else _default(each)
        cells = (f"`{key}`", _takes(each), default, " ".join(each["description"].split()))
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def _takes(schema: Schema) -> str:
    if "$ref" in schema:
        return _link(next(_links(schema)))
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        has_default = schema.get("default") is not None
        return " or ".join(_takes(c) for c in choices if has_default or c.get("type") != "null")
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return " or ".join(f"`{value}`" for value in values)
    if schema.get("type") == "array":
        return f"list of {_takes(schema['items'])}"
    if any(_links(schema)):
        return f"by name: {_takes(schema['additionalProperties'])}"
    bounds = [f"{sign} {schema[key]:,}" for key, sign in _BOUNDS.items() if key in schema]
    return " ".join([_WORDS.get(schema["type"], str(schema["type"])), ", ".join(bounds)]).strip()


def _default(schema: Schema) -> str:
    value = schema.get("default")
    if "$ref" in schema or value in (None, "", [], {}):
        return ""
    text = value if isinstance(value, str) else json.dumps(value).replace('"', "")
    return f"`{text}`" if len(text) < 60 else "all"


def _link(name: str) -> str:
    title = _TITLES.get(name, name).lower()
    return f"[{title}](#{title.replace(' ', '-')})"


def _links(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and "$ref" in schema:
        yield schema["$ref"].rpartition("/")[2]
    elif isinstance(schema, dict):
        yield from _links([value for key, value in schema.items() if key != "$defs"])
    elif isinstance(schema, list):
        for each in schema:
            yield from _links(each)


if __name__ == "__main__":
    print(reference(), end="")
