"""The OpenAPI document as a page. It is rendered on the server, and needs no script."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import slugify
from ninja import NinjaAPI

Schema = dict[str, Any]


class Member(NamedTuple):
    name: str
    place: str
    type: SafeString
    required: bool
    note: SafeString


def reference_page(request: HttpRequest, api: NinjaAPI, errors: dict[int, str]) -> HttpResponse:
    document = api.get_openapi_schema()
    shapes: dict[str, Schema] = document["components"]["schemas"]
    groups = defaultdict(list)
    for route, operations in document["paths"].items():
        for method, operation in operations.items():
            groups[operation["tags"][0]].append(
                {"method": method.upper(), "path": route, **_operation(operation, shapes)}
            )
    context = {
        "groups": dict(groups),
        "shapes": [(name, _anchor(name), _members(shapes[name])) for name in _response_schemas(document, shapes)],
        "errors": [(status, _prose(meaning)) for status, meaning in sorted(errors.items())],
        "root": request.build_absolute_uri(api.get_root_path({})),
    }
    return render(request, "vidima/api/reference.html", context)


def _operation(operation: Schema, shapes: dict[str, Schema]) -> dict[str, Any]:
    takes = [_member(each["name"], each["in"], each["schema"], each["required"]) for each in operation["parameters"]]
    for name in _named_in(operation.get("requestBody")):
        takes += _members(shapes[name], place="body")
    gives = [
        (status, _type(content["schema"]) if media == "application/json" else media)
        for status, response in operation["responses"].items()
        for media, content in response["content"].items()
        if status < 400
    ]
    note = _prose(operation.get("description", ""))
    return {**operation, "roles": operation["x-roles"], "note": note, "takes": takes, "gives": gives}


def _response_schemas(document: Schema, shapes: dict[str, Schema]) -> list[str]:
    names = _named_in([each["responses"] for path in document["paths"].values() for each in path.values()])
    for name in names:  # the list grows during the loop
        names += [inner for inner in _named_in(shapes[name]) if inner not in names]
    return [name for name in names if "properties" in shapes[name] or "enum" in shapes[name]]


def _named_in(part: Any) -> list[str]:
    if isinstance(part, dict) and "$ref" in part:
        return [part["$ref"].rpartition("/")[2]]
    inner = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return list(dict.fromkeys(name for each in inner for name in _named_in(each)))


def _members(shape: Schema, place: str = "") -> list[Member]:
    if "enum" in shape:
        return [_member("one of", place, shape, required=True)]
    required = shape.get("required", ())
    return [_member(name, place, schema, name in required) for name, schema in shape["properties"].items()]


def _member(name: str, place: str, schema: Schema, required: bool) -> Member:
    default = f" Default: `{json.dumps(schema['default'])}`." if schema.get("default") else ""
    return Member(name, place, _type(schema), required, _prose(schema.get("description", "") + default))


def _type(schema: Schema) -> SafeString:
    if "$ref" in schema:
        (name,) = _named_in(schema)
        return format_html('<a href="#{}">{}</a>', _anchor(name), name)
    if "anyOf" in schema:
        return format_html_join(" or ", "{}", ((_type(each),) for each in schema["anyOf"]))
    if "enum" in schema:
        return format_html_join(", ", "<code>{}</code>", ((each,) for each in schema["enum"]))
    if "items" in schema:
        return format_html("list of {}", _type(schema["items"]))
    return format_html("{}", schema.get("format") or schema.get("type", "any"))


def _anchor(name: str) -> str:
    return f"shape-{slugify(name)}"


def _prose(text: str) -> SafeString:
    """Descriptions are Markdown, of which they use only backticks."""
    parts = enumerate(text.split("`"))
    return format_html_join("", "{}", ((format_html("<code>{}</code>", part) if n % 2 else part,) for n, part in parts))
