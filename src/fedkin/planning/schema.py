"""A first schema, drafted from data at hand, for the sites to check."""

import math

import tomli_w

from fedkin.core.state import Values
from fedkin.data import Federation
from fedkin.data.readers.tables.columns import RARE
from fedkin.tasks.labels import label_names

DEVIATIONS = 2
"""How far from its mean a column's range reaches. A wider one leaves less signal in the noise."""
HEADER = """\
# The classes, and a table's columns. All of this is taken as public, yet it was drafted from data.
# Have each site check it, and replace whatever says more than common knowledge does.
# A number outside its range counts as the nearer end, so give the range of ordinary values.
# An unlisted category counts as empty, an unlisted column is not used, and an unlisted class is an
# error.

"""


def draft(federation: Federation) -> str:
    """Returns the text of a schema file for what the sites agreed on."""
    text = HEADER + tomli_w.dumps({"format": 1, "classes": list(label_names(federation.classes))})
    columns = federation.load_info.columns
    for column in columns.columns if columns else ():
        if declared := _declared(column):
            text += "\n[[columns]]\n" + tomli_w.dumps({"name": column["name"]} | declared)
    return text


def _declared(column: Values) -> Values:
    if "categories" in column:
        named = [name for name in column["categories"] if name != RARE]
        return {"categories": named} if named else {}
    mean, reach = column["mean"], DEVIATIONS * column["deviation"]
    digits = -math.floor(math.log10(reach / 2))  # so that it is round, and no exact statistic
    return {
        "low": round(mean - reach, digits) + 0.0,  # never -0.0
        "high": round(mean + reach, digits) + 0.0,
        "may_be_empty": bool(column["empty"]),
    }
