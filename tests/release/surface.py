"""Describes the public surface of the installed Tilewright, and compares two such descriptions.

A description maps the path of each name, argument, flag or field to the facts that callers rely on:

    "python > tune > seconds": {"position": 1, "by_name": true, "default": "None"}
    "rest > POST /v1/jobs > body > seed": {"accepts": ["integer"], "default": 0}
"""

import dataclasses
import inspect
import re
import typing
from importlib.metadata import distribution

import typer

import tilewright as tw
from codegen.exports import FORMATS
from tensor_ir.ops import OPS
from tilewright.cli.main import app
from tilewright.pytorch.options import Options

SEPARATOR = " > "
_PUBLIC_SPECIAL_METHODS = ("__call__", "__enter__", "__exit__")
_NEVER_CONSTRUCTED = ("Kernel", "Workload")  # their constructors take internal objects


def describe_surface(openapi):
    """The whole description. `openapi` is what a running server gives at /openapi.json."""
    entries = [*_python(), *_workloads(), *_packaging(), *_routes(openapi)]
    entries += _command(("command",), typer.main.get_command(app))
    return {SEPARATOR.join(path): facts for path, facts in entries}


def broken_promises(released, current):
    """Says, in a line each, how a program written against `released` could fail on `current`."""
    broken = []
    for path, promised in released.items():
        if path not in current:
            broken.append(f"{path} is gone")
            continue
        for fact, old in promised.items():
            if not _still_holds(fact, old, new := current[path].get(fact)):
                broken.append(f"{path}: {fact} was {old}, and is {new}")
    for path, facts in current.items():
        has_callers = path.rpartition(SEPARATOR)[0] in released
        if has_callers and facts.get("required") and not released.get(path, {}).get("required"):
            broken.append(f"{path} has become required")
    return broken


def _still_holds(fact, old, new):
    if fact == "required":  # dropping a requirement harms nobody
        return True
    if fact == "accepts":
        return new is None or set(old) <= set(new)
    if fact == "gives":
        return new is not None and set(new) <= set(old)
    if fact == "bases":
        return new is not None and set(old) <= set(new)
    return old == new


def _facts(**facts):
    """Only what is offered is a promise, so facts that do not apply are left out."""
    return {
        name: value for name, value in facts.items() if value is not None and value is not False
    }


def _python():
    work = {"op": "matmul", "m": 2, "n": 2, "k": 2}
    kernel = tw.compile(work, _PLAIN_MATMUL_SCHEDULE)
    # Some attributes exist only on an instance. A client connects only when it is asked something.
    with tw.Client("http://127.0.0.1") as client:
        instances = {"Client": client, "Kernel": kernel, "ServerError": tw.ServerError("")}
    for name in (*tw.__all__, "__version__"):
        value = getattr(tw, name)
        if inspect.isclass(value):
            yield from _class(name, value, instances.get(name))
        else:
            yield from _member(("python", name), value)
    # These are handed to callers, though `tilewright` has no names for them.
    (report,) = typing.get_args(typing.get_type_hints(tw.torch_reports)["return"])
    (row,) = typing.get_args(typing.get_type_hints(report)["rows"])
    yield from _class("torch_reports()[i]", report)
    yield from _class("torch_reports()[i].rows[j]", row)
    yield from _class("Workload.inputs[i]", type(kernel.workload.inputs[0]))
    yield ("torch.compile",), {}
    for option in dataclasses.fields(Options):
        yield ("torch.compile", option.name), {"default": repr(option.default)}


_PLAIN_MATMUL_SCHEDULE = {
    "version": 1,
    "threads": 1,
    "stages": [
        {
            "stage": "s0",
            "loops": [["a0", 1, "serial"], ["a1", 1, "serial"], ["r0", 1, "serial"]],
            "accumulate_at": 2,
        }
    ],
}


def _class(name, kind, instance=None):
    path = ("python", name)
    public_bases = [
        base
        for base in kind.__mro__[1:]
        if base.__module__ == "builtins" or base.__name__ in tw.__all__
    ]
    yield path, {"bases": sorted(base.__name__ for base in public_bases)}
    is_constructed = name in tw.__all__ and name not in _NEVER_CONSTRUCTED
    has_own_constructor = inspect.isfunction(kind.__init__) or issubclass(kind, tuple)
    if has_own_constructor and (is_constructed or issubclass(kind, tuple)):
        yield from _signature((*path, "()"), kind)
    members = set(dir(kind if instance is None else instance))
    members |= set(getattr(kind, "__dataclass_fields__", ()))
    members -= {*dir(tuple), *dir(Exception)}
    for member in sorted(members):
        if not member.startswith("_") or member in _PUBLIC_SPECIAL_METHODS:
            yield from _member((*path, member), getattr(kind, member, None))


def _member(path, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from _signature(path, value)
    else:
        yield path, {}


def _signature(path, function):
    yield path, {"callable": True}
    if path[-1] == "__exit__":  # only `with` calls it
        return
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        kind, has_default = parameter.kind, parameter.default is not parameter.empty
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield (*path, "*" if kind == parameter.VAR_POSITIONAL else "**"), {}
            continue
        facts = _facts(
            position=position if kind != parameter.KEYWORD_ONLY else None,
            by_name=kind != parameter.POSITIONAL_ONLY,
            default=has_default and repr(parameter.default),
            required=not has_default,
        )
        yield (*path, parameter.name), facts


def _workloads():
    for name, op in OPS.items():
        for path, facts in _signature(("op", name), op):
            yield path, _facts(default=facts.get("default"), required=facts.get("required"))
    for name, export in FORMATS.items():
        yield ("export", name), {"accepts": sorted(export.kinds)}


def _packaging():
    installed = distribution("tilewright")
    for entry_point in installed.entry_points:
        yield ("entry point", entry_point.group, entry_point.name), {}
    for extra in installed.metadata.get_all("Provides-Extra"):
        yield ("extra", extra), {}


def _command(path, command):
    yield path, {}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        facts = _facts(
            default=parameter.default is not None and str(parameter.default),
            required=parameter.required,
            repeats=parameter.multiple or parameter.nargs == -1,
            variable=parameter.envvar,
        )
        if parameter in arguments:
            yield (*path, f"argument {arguments.index(parameter) + 1}"), facts
        else:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield (*path, flag), facts | {"takes_value": not parameter.is_flag}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command((*path, name), subcommand)


def _routes(openapi):
    models = openapi["components"]["schemas"]
    for route, operations in openapi["paths"].items():
        for method, operation in operations.items():
            # A caller never writes the name of a path's parameter.
            path = ("rest", f"{method.upper()} {re.sub(r'{[^}]*}', '{}', route)}")
            yield path, {}
            for parameter in operation.get("parameters", []):
                if parameter["in"] != "path":
                    place = (*path, f"{parameter['in']} {parameter['name'].lower()}")
                    yield from _request(place, parameter["schema"], models, parameter["required"])
            body = operation.get("requestBody", {})
            if schema := _json_schema(body):
                yield from _request((*path, "body"), schema, models, body.get("required"))
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    yield from _response((*path, status), _json_schema(response), models)
    yield from _response(("rest", "any error"), models["Problem"], models)


def _json_schema(message):
    return message.get("content", {}).get("application/json", {}).get("schema", {})


def _request(path, schema, models, is_required):
    options = _alternatives(schema, models)
    accepted = sorted(
        {value for option in options for value in option.get("enum") or _types([option])}
    )
    yield (
        path,
        _facts(accepts=accepted or None, default=schema.get("default"), required=is_required),
    )
    for name, field, is_field_required in _fields(options):
        yield from _request((*path, name), field, models, is_field_required)


def _response(path, schema, models):
    options = _alternatives(schema, models)
    yield path, _facts(gives=_types(options) or None)
    for name, field, _ in _fields(options):
        yield from _response((*path, name), field, models)


def _alternatives(schema, models):
    """The members of a union, or the one schema, with references followed."""
    if "$ref" in schema:
        return _alternatives(models[schema["$ref"].rpartition("/")[2]], models)
    if "anyOf" in schema:
        return [found for part in schema["anyOf"] for found in _alternatives(part, models)]
    return [schema]


def _types(options):
    return sorted({option["type"] for option in options if "type" in option})


def _fields(options):
    """Each field of an object, and an array's items as the field `[]`."""
    for option in options:
        if option.get("items"):
            yield "[]", option["items"], False
        for name, field in option.get("properties", {}).items():
            yield name, field, name in option.get("required", [])
