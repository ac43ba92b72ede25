"""The table of settings in docs/reference.md, from their declarations."""

from typing import Any

from ciffnet.config import Config
from ciffnet.evaluation.sweeps import as_typed
from tfrecords_tools.tables.output import to_markdown


def settings_table() -> str:
    rows = []
    for name, field in Config.model_fields.items():
        declared: Any = field.json_schema_extra
        value = list(field.default) if isinstance(field.default, tuple) else field.default
        default = "" if value in (None, [], "") else f"`{as_typed(value)}`"
        scope = f"{declared['scope']}, may change" if declared["resumable"] else declared["scope"]
        scope = scope.replace("every phase", "all").replace("each its own", "all")
        rows.append([f"`{name}`", default, scope, field.description])
    return to_markdown(["Setting", "Default", "Affects", "Meaning"], rows)


if __name__ == "__main__":
    print(settings_table())
