"""The latest design that `mflc design` stored for this model's estimates."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from mflc.folders.folder import is_intact
from mflc.reporting.parts import Block, Facts, Table, Text, number
from mflc.reporting.source import Source

_MOST_ROWS = 60


def design(s: Source) -> Iterator[Block]:
    name, found = next(_stored(s), ("", {}))
    if not found:
        return
    schedule, table = pd.DataFrame(found["schedule"]), pd.DataFrame(found["parameters"])
    kind = "An optimised design" if found["given"] else "A design"
    yield Text(f"{kind} for these estimates, from {name}. Its information is by this method: {found['method']}.")
    figures = {"Subjects": f"{schedule.drop_duplicates('GROUP')['SUBJECTS'].sum():,}"}
    figures["D-criterion"] = number(found["criterion"], ".5g") if found["criterion"] else "singular"
    figures |= {"D-efficiency against the given design": f"{found['efficiency']:.1%}"} if found["efficiency"] else {}
    yield Facts(figures, "figures")
    columns = {"parameter": ("Parameter", ""), "value": ("Value", ".4g"), "se": ("SE", ".3g"), "rse": ("RSE", ".1%")}
    if found["given"]:
        table["given_rse"] = table["parameter"].map({r["parameter"]: r["rse"] for r in found["given"]["parameters"]})
        columns["given_rse"] = "RSE of the given design", ".1%"
    yield Table("design", table, columns | {"note": ("", "")}, "The standard errors that this design should give.")
    columns = {name: (name, ".0f" if schedule[name].dtype.kind == "i" else ".4g") for name in schedule.columns}
    caption = "Each group's subjects, dose, times and samples."
    caption += f" These are the first {_MOST_ROWS} of {len(schedule):,} rows." * (len(schedule) > _MOST_ROWS)
    yield Table("design-schedule", schedule, columns, caption, _MOST_ROWS)
    yield from (Text(f"For this design, {d['message']}.", "note") for d in found["warnings"])


def _stored(s: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """The latest first. `--out` can put another model's design into the folder, and a user can edit one."""
    names = [name for name in s.manifest.get("files", ()) if re.fullmatch(r"design-\d+\.json", name)]
    estimates = {name: x for name, x in s.fit.parameters.items() if name not in s.fit.estimate.fixed}
    for name in sorted(names, key=lambda name: (len(name), name), reverse=True):
        if (folder := s.result.folder) and is_intact(folder / name, s.manifest):
            found = json.loads((folder / name).read_bytes())
            values = {row["parameter"]: row["value"] for row in found["parameters"]}
            if values.keys() == estimates.keys() and all(math.isclose(values[n], estimates[n]) for n in values):
                yield name, found
