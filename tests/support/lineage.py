"""Catches OpenLineage events on loopback, and holds them to the specification.

No package of OpenLineage ships its JSON Schema. The client's classes are generated from it, so they are
turned back into one here.
"""

import json
import pkgutil
import types
import typing
from contextlib import contextmanager
from enum import Enum
from functools import cache
from importlib import import_module

import attrs
from jsonschema import Draft202012Validator
from openlineage.client import generated
from openlineage.client.generated.base import BaseFacet, RunEvent
from openlineage.client.serde import Serde

from tests.support.web import web

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FORMATS = {"runId": "uuid", "eventTime": "date-time"}


@contextmanager
def collector():
    """Gives the environment that makes Airflow send its events here, and the list that they go to."""
    events = []

    def reply(request):
        events.append(json.loads(request.body))
        return 201, b"{}"

    with web(reply) as url:
        yield {"OPENLINEAGE_URL": url}, events


def reported(operator):
    """The inputs and the outputs of an operator that has run, as they would be sent, by their whole names."""
    lineage = operator.get_openlineage_facets_on_complete(None)
    sides = [list(map(Serde.to_dict, side)) for side in (lineage.inputs, lineage.outputs)]
    for dataset in (*sides[0], *sides[1]):
        check_facets(dataset)
    return [by_name(side) for side in sides]


def by_name(datasets):
    found = {(one["namespace"], one["name"]): summary(one) for one in datasets}
    assert len(found) == len(datasets)
    return found


def summary(dataset):
    facets = dataset["facets"]
    [figures] = (dataset.get("inputFacets") or dataset.get("outputFacets") or {"": {}}).values()
    return types.SimpleNamespace(
        version=facets.get("version", {}).get("datasetVersion"),
        columns={one["name"]: one["type"] for one in facets.get("schema", {}).get("fields", ())},
        rows=figures.get("rowCount"),
        links=[one["name"] for one in facets.get("symlinks", {}).get("identifiers", ())],
    )


def check_event(event):
    assert event["schemaURL"] == RunEvent._get_schema()
    _validate(event, _schema(RunEvent))
    for owner in (event["run"], event["job"], *event.get("inputs", ()), *event.get("outputs", ())):
        check_facets(owner)


def check_facets(owner):
    for group in ("facets", "inputFacets", "outputFacets"):
        for key, facet in owner.get(group, {}).items():
            kind = _standard_facets().get(facet["_schemaURL"])
            assert kind or key.startswith(("airflow", "unknownSource")), key  # the provider's own
            _validate(facet, _schema(kind or BaseFacet))


def _validate(document, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(document)


@cache
def _standard_facets():
    modules = [
        import_module(f"{generated.__name__}.{one.name}") for one in pkgutil.iter_modules(generated.__path__)
    ]
    classes = [one for module in modules if module is not generated.base for one in vars(module).values()]
    facets = (one for one in classes if isinstance(one, type) and issubclass(one, BaseFacet))
    return {one._get_schema(): one for one in facets if one.__module__ != BaseFacet.__module__}


def _schema(kind, above=()):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return {"anyOf": [_schema(one, above) for one in arguments if one is not type(None)]}
    if origin is list:
        return {"type": "array", "items": _schema(arguments[0], above)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1], above)}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return {"enum": [one.value for one in kind]}
    if not attrs.has(kind) or kind in above:
        return {"type": _PLAIN[kind]} if kind in _PLAIN else {}
    hints, fields = typing.get_type_hints(kind), attrs.fields(kind)
    properties = {one.name: _schema(hints[one.name], (*above, kind)) for one in fields}
    for name in properties.keys() & _FORMATS:
        properties[name]["format"] = _FORMATS[name]
    required = [one.name for one in fields if type(None) not in typing.get_args(hints[one.name])]
    return {"type": "object", "properties": properties, "required": required}
