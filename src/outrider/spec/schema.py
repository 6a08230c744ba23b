"""The JSON Schema of a scenario, for editors."""

from typing import Any

from outrider.spec import keys


def json_schema() -> dict[str, Any]:
    """Draft 7, which TOML editors read best. It knows the built-in back ends' tables only."""
    job_keys = keys.JOB.schema["properties"]
    cluster_keys = {
        name: {"$ref": f"#/definitions/job/properties/{name}"} if name in job_keys else schema
        for name, schema in keys.CLUSTER.schema["properties"].items()
    }
    job = {"$ref": "#/definitions/job"}
    top = keys.SCENARIO.schema["properties"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Outrider scenario",
        **keys.SCENARIO.schema,
        "required": ["jobs"],
        "properties": {
            **top,
            "defaults": {"description": top["defaults"]["description"], "allOf": [job]},
            "jobs": {**top["jobs"], "minProperties": 1, "additionalProperties": job},
            "clusters": {
                **top["clusters"],
                "additionalProperties": {**keys.CLUSTER.schema, "properties": cluster_keys},
            },
        },
        "definitions": {"job": keys.JOB.schema},
    }
