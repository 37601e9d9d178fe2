"""Pins the signatures, result types and exceptions that `import serupa` exports."""

import dataclasses
import inspect
import typing

import serupa
from tests.support.signatures import format_type


def iter_signature_lines(name, function):
    hints = typing.get_type_hints(function)
    yield f"{name}() -> {format_type(hints['return'])}"
    parameters = inspect.signature(function).parameters.values()
    # The order of keyword-only parameters is no part of the contract.
    for parameter in sorted(parameters, key=lambda p: p.name if p.kind is p.KEYWORD_ONLY else ""):
        if parameter.name != "self":
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            annotation = format_type(hints[parameter.name])
            yield f"    {parameter.kind.description} {parameter.name}: {annotation}{default}"


def iter_class_lines(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:] if is_public_base(base)]
    yield f"class {name}({', '.join(bases)})"
    if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        for field_name, annotation in typing.get_type_hints(cls).items():
            if typing.get_origin(annotation) is not typing.ClassVar:
                yield f"    {field_name}: {format_type(annotation)}"
        for property_name, _ in inspect.getmembers(cls, lambda item: isinstance(item, property)):
            yield f"    property {property_name}"
    elif not issubclass(cls, Exception):
        for method_name, method in inspect.getmembers(cls, inspect.isfunction):
            if method_name == "__init__" or not method_name.startswith("_"):
                yield from iter_signature_lines(f"{name}.{method_name}", method)


def is_public_base(cls):
    return cls in (Exception, dict, list, tuple) or cls.__name__ in serupa.__all__


def test_python_api_matches_snapshot(assert_snapshot):
    lines = []
    for name in serupa.__all__:
        member = getattr(serupa, name)
        iter_lines = iter_class_lines if inspect.isclass(member) else iter_signature_lines
        lines += iter_lines(name, member)
    [activity_type, _] = typing.get_args(typing.get_type_hints(serupa.Status)["indexing"])
    lines += iter_class_lines("Status.indexing", activity_type)
    assert_snapshot("python-api.txt", lines)
