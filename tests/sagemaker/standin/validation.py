"""Checking a request against botocore's service model, with the maximums and patterns that the client skips."""

import functools
import re

import botocore.session
import re2
from botocore.validate import ParamValidator


@functools.cache
def _model():
    return botocore.session.get_session().get_service_model("sagemaker")


def complaints(operation, request):
    shape = _model().operation_model(operation).input_shape
    report = ParamValidator().validate(request, shape)
    return report.generate_report().splitlines() if report.has_errors() else list(_beyond_limits(request, shape, ""))


def _beyond_limits(value, shape, where):
    limits = shape.metadata
    if "max" in limits and (len(value) if isinstance(value, str | list | dict) else value) > limits["max"]:
        yield f"{where} is over its limit of {limits['max']}"
    if "enum" in limits and value not in limits["enum"]:
        yield f"{where} cannot be {value!r}"
    if "pattern" in limits and not (re2 if "\\p{" in limits["pattern"] else re).fullmatch(limits["pattern"], value):
        yield f"{where} must match {limits['pattern']}"
    if shape.type_name == "structure":
        for name, member in value.items():
            yield from _beyond_limits(member, shape.members[name], f"{where}.{name}")
    elif shape.type_name == "list":
        for item in value:
            yield from _beyond_limits(item, shape.member, where)
    elif shape.type_name == "map":
        for key, item in value.items():
            yield from _beyond_limits(key, shape.key, where)
            yield from _beyond_limits(item, shape.value, f"{where}.{key}")
