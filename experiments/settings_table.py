"""The table of settings in docs/reference.md, from their declarations."""

from typing import Any

from ciffnet.config import Config
from tfrecords_tools.delimited import to_markdown


def settings_table() -> str:
    rows = []
    for name, field in Config.model_fields.items():
        declared: Any = field.json_schema_extra
        default = "" if field.default in (None, (), "") else f"`{str(field.default).lower()}`"
        scope = declared["scope"] + ", may change" * declared["resumable"]
        rows.append([f"`{name}`", default, scope, field.description])
    return to_markdown(["Setting", "Default", "Affects", "Meaning"], rows)


if __name__ == "__main__":
    print(settings_table())
