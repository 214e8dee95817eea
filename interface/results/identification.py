"""What `identify` gives, and its verdict in plain words. It is made from its plain records."""

from collections.abc import Iterator
from functools import cached_property
from html import escape

import pandas as pd

from mflc.grammar.diagnostic import Diagnostic, count
from mflc.results.resampling import Record, Resampled
from mflc.results.wording import listed

_SAME, _OTHER_FIT = 0.1, 0.2  # of the OFV
_PLAIN = {"POP_CLMM*POP_KM": "Vmax", "POP_VMAX": "Vmax", "POP_VMAX/POP_KM": "Vmax/KM"}


class Identification(Resampled):
    kind, unit = "identify", "profile"

    @property
    def _about(self) -> Record:
        return self.records[0]

    @cached_property
    def _profiles(self) -> dict[str, Record]:
        return {record["name"]: record for record in self.records[1:]}

    def _singles(self, *statuses: str) -> list[str]:
        return [name for name, r in self._profiles.items() if len(r["members"]) == 1 and r["status"] in statuses]

    @property
    def determined(self) -> list[str]:
        return self._singles("determined")

    @property
    def undetermined(self) -> list[str]:
        """The parameters that lack a lower or an upper limit."""
        return self._singles("undetermined")

    @property
    def combinations(self) -> list[str]:
        """Those that the data determine, of parameters that they do not."""
        found = (r for r in self._profiles.values() if r["status"] == "determined")
        return [r["name"] for r in found if not {*r["members"]} & {*self.determined}]

    @property
    def rivals(self) -> list[Record]:
        """Other optima that fit about as well, and lie outside some parameter's interval. The best of each kind."""
        found: dict[tuple[tuple[str, int], ...], Record] = {}
        for end in sorted(self._about["particles"] + self._about["twins"], key=lambda end: end["ofv"]):
            values, gap = end["values"], end["ofv"] - self._about["best"]["ofv"]
            sides = {name: _beyond(r, values[name]) for name, r in self._profiles.items() if name in values}
            outside = tuple((name, side) for name, side in sides.items() if side)
            if outside and gap < self._about["threshold"] - _SAME:
                swapped = end["flip_flop"] != self._about["best"]["flip_flop"]
                rival = {"dofv": gap, "differs": [name for name, _ in outside], "flip_flop": swapped, "values": values}
                found.setdefault(outside, rival)
        return list(found.values())

    @property
    def identifiable(self) -> bool:
        return not (self._singles("undetermined", "weak", "unknown") or self.rivals)

    @property
    def counts(self) -> dict[str, int]:
        found = {status: len(self._singles(status)) for status in ("determined", "weak", "undetermined", "unknown")}
        return found | {"failed": int(self._about["status"] == "failed")}

    @property
    def summary(self) -> str:
        return f"{count(sum(self.counts.values()), 'parameter')}: {len(self.determined)} determined"

    @property
    def convergence(self) -> Record:
        """Of the swarm, after each particle's last descent."""
        best, history = self._about["best"]["ofv"], self._about["generations"]
        gaps = [end["ofv"] - best for end in self._about["particles"]]
        agreeing = sum(gap < _SAME for gap in gaps)
        found = {"generations": len(history), "particles": self.options["particles"] * bool(history)}
        return found | {"agreeing": agreeing, "converged": 2 * agreeing >= found["particles"], "ofv": best}

    @property
    def verdict(self) -> str:
        """A finding on each line."""
        return "\n".join(self._findings())

    def _findings(self) -> Iterator[str]:
        profiles, loose = self._profiles, self._singles("undetermined", "weak")
        if not self._singles("undetermined", "weak", "unknown"):
            yield "The data determine every parameter" + (" near this optimum." if self.rivals else ".")
        elif self.undetermined:
            yield f"The data cannot determine {listed(self.undetermined)}."
        for group, names in self._groups():
            known = f"{listed([_PLAIN.get(name, name) for name in names])} {'is' if len(names) == 1 else 'are'}"
            yield f"Of {listed(group)}, only {known} determined: {self._intervals(*names)}."
        yield from self._saturation()
        for name in loose:
            yield self._loose(profiles[name])
        for name in self._singles("unknown"):
            value = profiles[name]["reached"][profiles[name]["ends"].index("failed")]
            yield f"{name} cannot be judged: no fit succeeds beyond {value:.3g}, where the data still allow it."
        for rival in self.rivals:
            values = listed([f"{name} = {rival['values'][name]:.3g}" for name in rival["differs"]])
            how = "fits better" if rival["dofv"] < -self._about["threshold"] else "fits about as well"
            why = " It swaps absorption and elimination (flip-flop)." * rival["flip_flop"]
            yield f"Another solution {how} (OFV {rival['dofv']:+z.2f}), with {values}.{why}"
        if loose and self.determined:
            yield f"The data do determine {listed(self.determined)}."

    def _groups(self) -> list[tuple[list[str], list[str]]]:
        """Parameters that combinations tie together, with those combinations."""
        groups: list[tuple[list[str], list[str]]] = []
        for name in self.combinations:
            members = self._profiles[name]["members"]
            tied = [group for group in groups if {*group[0]} & {*members}]
            joined = [*dict.fromkeys([*(m for group in tied for m in group[0]), *members])]
            groups = [*(g for g in groups if g not in tied), (joined, [*(n for g in tied for n in g[1]), name])]
        return groups

    def _saturation(self) -> Iterator[str]:
        """The built-in model has CLMM = Vmax/KM as a parameter, and the field speaks of Vmax."""
        status = {_PLAIN.get(name, name): (name, r["status"] == "determined") for name, r in self._profiles.items()}
        if {"Vmax", "POP_KM"} <= status.keys():
            (vmax, known), km = status["Vmax"], "POP_KM"
            if known and km in self.determined:
                yield f"Both Vmax and KM are determined: {self._intervals(vmax, km)}."
            elif not known and "POP_CLMM" in self.determined and km in self._singles("undetermined", "weak"):
                yield f"Of Vmax and KM, only Vmax/KM is determined: {self._intervals('POP_CLMM')}."

    def _intervals(self, *names: str) -> str:
        form = "{name} = {estimate:.4g} ({level:.4g}% interval {lower:.4g} to {upper:.4g})"
        return listed([form.format(level=100 * self.options["level"], **self._profiles[name]) for name in names])

    def _loose(self, record: Record) -> str:
        name, lower, upper = record["name"], record["lower"], record["upper"]
        if record["status"] == "weak":
            return f"{name} is only weakly determined: it may be anything from {lower:.3g} to {upper:.3g}."
        if lower is None and upper is None:
            return "{} fits as well at every value tried, from {:.3g} to {:.3g}.".format(name, *record["reached"])
        side = int(upper is None)
        end, reached = record["ends"][side], record["reached"][side]
        limit = f"{name} is at {f'least {lower:.3g}' if side else f'most {upper:.3g}'}"
        if end == "failed":
            return f"{limit}, and no fit succeeds beyond {reached:.3g}."
        if end == "bound":
            return f"{limit}, and may lie at its bound of {reached:z.3g}."
        if not side and reached >= 0:
            return f"{limit}, and cannot be told from zero."
        return f"{limit}, and the data set no {'upper' if side else 'lower'} limit."

    def _warnings(self) -> list[Diagnostic]:
        found, about, swarm = [], self._about, self.convergence
        if (gain := about["fitted"]["ofv"] - about["best"]["ofv"]) > _OTHER_FIT:
            message = f"the profiles are about an optimum whose OFV is lower than the fit's by {gain:.2f}"
            hint = "give its estimates as INIT values, or fit with ESTIMATION(..., search = GLOBAL)"
            found.append(Diagnostic("better-optimum", message, None, hint, "warning"))
        if (dip := min(rise for r in self._profiles.values() for _, rise in r["curve"])) < -_OTHER_FIT:
            message = f"a profile falls {-dip:.2f} below the optimum, so the intervals are rough"
            found.append(Diagnostic("rough-profile", message, severity="warning"))
        if not swarm["converged"]:
            message = "only {agreeing} of {particles} particles ended at the best OFV, so there may be a better one"
            hint = "raise --particles or --generations"
            found.append(Diagnostic("swarm-scattered", message.format(**swarm), None, hint, "warning"))
        return found

    def rows(self) -> dict[str, list[Record]]:
        best, ends = self._about["best"]["ofv"], self._about["particles"]
        keys = ("estimate", "lower", "upper", "status")
        return {
            "parameters": [{"parameter": name} | {key: r[key] for key in keys} for name, r in self._profiles.items()],
            "profiles": [
                {"parameter": name, "value": value, "dofv": rise}
                for name, r in self._profiles.items()
                for value, rise in r["curve"]
            ],
            "generations": list(self._about["generations"]),
            "particles": [{"dofv": end["ofv"] - best} | {n: end["values"].get(n) for n in self._names} for end in ends],
        }

    @property
    def profiles(self) -> pd.DataFrame:
        return self._frame("profiles")

    @property
    def generations(self) -> pd.DataFrame:
        return self._frame("generations")

    @property
    def particles(self) -> pd.DataFrame:
        return self._frame("particles")

    def to_dict(self) -> Record:
        names = ("verdict", "identifiable", "determined", "undetermined", "combinations", "rivals", "convergence")
        return {name: getattr(self, name) for name in names} | super().to_dict()

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(line)}</p>" for line in self._findings()) + super()._repr_html_()


def _beyond(record: Record, value: float) -> int:
    """-1 below the interval, 1 above it, and 0 within."""
    lower, upper = record["lower"], record["upper"]
    return int(upper is not None and value > upper) - int(lower is not None and value < lower)
