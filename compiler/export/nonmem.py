"""A NONMEM control stream: a specific ADVAN where one fits, ADVAN5 for other linear systems, and otherwise $DES."""

import textwrap
from collections.abc import Iterator, Mapping
from math import isfinite
from types import MappingProxyType

from mflc.compiler.candidates import describe
from mflc.compiler.export.coding import Coder
from mflc.compiler.export.program import CLOCK, DATA, cannot
from mflc.compiler.export.rewriting import elementary, formula_of, rewrite
from mflc.compiler.graph import Graph
from mflc.compiler.model import Model, Structure
from mflc.compiler.statistics import PREDICTION
from mflc.compiler.system import system_of
from mflc.grammar.formula import Apply, Formula, Name, Number, apply

# By depot and number of peripherals: the routine, and its names for VC, QP1, VP1, QP2 and VP2.
_ROUTINES = {
    (False, 0): ("ADVAN1 TRANS2", "V"),
    (True, 0): ("ADVAN2 TRANS2", "V"),
    (False, 1): ("ADVAN3 TRANS4", "V1 Q V2"),
    (True, 1): ("ADVAN4 TRANS4", "V2 Q V3"),
    (False, 2): ("ADVAN11 TRANS4", "V1 Q2 V2 Q3 V3"),
    (True, 2): ("ADVAN12 TRANS4", "V2 Q3 V3 Q4 V4"),
}
_GENERAL, _DIFFERENTIAL = "ADVAN5 TRANS1", "ADVAN13 TOL=9"
_OPTIONS = {"bioavailability": "F", "lag": "ALAG", "duration": "D", "rate": "R"}
_METHODS = {"FOCEI": "INTERACTION ", "FOCE": "", "LAPLACE": "LAPLACIAN INTERACTION "}
_INFINITE = 1e6  # NONMEM's bound for an unbounded theta
_WIDTH = 120  # of the 160 characters that a line may have


class Nonmem(Coder):
    TARGET = "NONMEM"
    LONGEST = 20
    RESERVED = (
        r"[A-IPRTYKQV]|(ALAG|[SFRDQVKAB]|ETA?|EPS|ERR|THETA|MU_|DAT|RAW_|MRG_|RPT_)\d+|K\d+T\d+|[A-E]\d{5}|A_\w*"
        r"|ID|L1|L2|DV|MDV|TIME|DATE|EVID|AMT|RATE|SS|II|ADDL|CMT|PCMT|CALL|CONT|DROP|SKIP|XVID\d|LLOQ|BLQ"
        r"|KA|SC|FO|VM|VSS|AOB|ALPHA|BETA|GAMMA|[XT]SCALE|THETA|ETA|EPS|ERR|OMEGA|SIGMA|DADT|DAETA|COM\w{0,3}|MTIME"
        r"|[CNE]?I?PRED[I]|[CNE]?PRED|[CNE]?I?W?RESI?|NPDE?|OBJI|NEWIND|NEWL2|ICALL|CALLFL|F_FLAG|MIX\w{0,3}|DOSTIM"
        r"|DOSREC|TSTATE|I_SS|ISSMOD|MT(DIFF|NOW|NEXT|PAST)|MNOW|MNEXT|MPAST|N(IREC|DREC|REP|PROB|THETA|ETA|EPS|VNT)"
        r"|I(REP|PROB|DEF|REV|RGG)|LIREC|NINDR|INDR\d|EVTREC|DATREC|GG|HH|DA|DP|DT|YLO|YUP|CTLO|CTUP|PR_Y|PR_CT|CORRL2"
        r"|[DPA]?(EXP|LOG|LOG10|SQRT|A?SIN|A?COS|A?TAN|ABS|INT|MOD|MIN|MAX)|GAMLN|PHI|P(DZ|ZR|NP|HE|NG)|FUNC[A-Z]"
        r"|VECTR[A-Z]|IF|THEN|ELSE|ELSEIF|ENDIF|END|DO|DOWHILE|WHILE|ENDDO|EXIT|RETURN|WRITE|PRINT|OPEN|CLOSE|REWIND"
    )
    SPELLING = MappingProxyType(
        {"^": "**", "!=": "/=", "EXP": "EXP", "LOG": "LOG", "SQRT": "SQRT", "LGAMMA": "GAMLN", "PHI": "PHI"}
    )

    def number(self, value: float) -> str:
        return super().number(value).upper()

    def assignment(self, variable: str, value: str) -> str:
        return _wrapped(f"{variable} = {value}", " &")

    def branch(self, variable: str, test: str, then: str, otherwise: str) -> list[str]:
        first, second = (self.assignment("  " + variable, value) for value in (then, otherwise))
        return [_wrapped(f"IF ({test}) THEN", " &"), first, "ELSE", second, "ENDIF"]

    def write(self) -> str:
        program, terms = self.program, self.error_terms()
        thetas = [name for name in program.statistics.thetas if name not in terms]
        numbers = {name: k for k, name in enumerate(program.states, 1)}
        for kind, names in (("THETA", thetas), ("ETA", program.etas), ("A", program.states)):
            self.references |= {name: f"{kind}({k})" for k, name in enumerate(names, 1)}
        self.references |= {CLOCK: "T"} | {f"eps{k}": f"EPS({k})" for k in (1, 2)}
        routine, constants = self._routine()
        self._heading(routine)

        self.block("$PK")
        if not program.etas:  # without an eta, NM-TRAN would take all records for one subject's
            self.lines.append(f"{self.name('no_iiv')} = ETA(1)")
        self.individual_parameters(program.kappas())
        if (scale := program.error_form()[1]) and PREDICTION not in scale.names():
            self.assign(self.name("sd_factor"), scale)
            terms = self.error_terms(Name("sd_factor"))
        for variable, formula in constants.items():
            self.assign(variable, formula)
        for compartment, option, formula in self.dose_options():
            self.assign(f"{_OPTIONS[option]}{numbers[compartment]}", formula)
        for part in (c for c in program.system.compartments if c.initial):
            self.assign(f"A_0({numbers[part.name]})", part.initial or Number(0))
        if volume := self._volume():
            self.assign(f"S{numbers['CENTRAL']}", volume)
        if routine == _DIFFERENTIAL:
            self.block("$DES")
            for name, formula in program.odes():
                self.assign(f"DADT({numbers[name]})", formula)

        self.block("$ERROR")
        self.references["scaled"] = "F"
        self.assign(self.name("ipred"), Name("scaled") if volume else program.system.prediction)
        self._error(terms)
        self.block(*map(self._theta, thetas), *self._omegas())
        self.lines += [f"$SIGMA {self._element(name)}" if name else "$SIGMA 1 FIX" for name in terms]
        method = _METHODS[program.model.estimation]
        method = "LAPLACIAN " * (program.censored and "LAPLACIAN" not in method) + method
        self.block(
            f"$ESTIMATION METHOD=CONDITIONAL {method}MAXEVALS=9999 PRINT=5 NOABORT",
            f"$TABLE ID TIME EVID DV PRED {self.name('ipred')}",
            "    NOAPPEND NOPRINT ONEHEADER FORMAT=s1PE17.9 FILE=model.tab",
        )
        return "\n".join(self.lines) + "\n"

    def _heading(self, routine: str) -> None:
        program = self.program
        title = describe(program.model.structure).encode("ascii", "replace").decode()[:60]
        labels = [*program.events, *map(self.name, program.columns)]
        sizes = {"PD": (len(labels) + 5, 50), "PC": (len(program.states) + 1, 30), "LVR": (len(program.etas) + 2, 30)}
        if large := [f"{size}={needed}" for size, (needed, usual) in sizes.items() if needed > usual]:
            self.lines.append(f"$SIZES {' '.join(large)}")
        self.lines += [
            f"$PROBLEM {title} (from mflc)",
            _wrapped(f"$INPUT {' '.join(labels)}"),
            f"$DATA {DATA} IGNORE=@",
            f"$SUBROUTINES {routine}",
        ]
        if routine in (_GENERAL, _DIFFERENTIAL):
            dosed = program.system.inputs[0].compartment
            self.lines.append("$MODEL")
            for name in program.states:
                roles = " DEFDOSE" * (name == dosed) + " DEFOBS" * (name == "CENTRAL")
                self.lines.append(f"  COMPARTMENT=({self.name(name)}{roles})")

    def _routine(self) -> tuple[str, dict[str, Formula]]:
        """The subroutines, and the parameters that they read."""
        program, system = self.program, self.program.system
        for (depot, peripherals), (routine, names) in _ROUTINES.items():
            usual = system_of(Model("ORAL", Structure("FO" if depot else "INST", peripherals=peripherals)))
            if usual.flows == system.flows and len(usual.compartments) == len(system.compartments):
                ours = map(Name, ("VC", "QP1", "VP1", "QP2", "VP2"))
                constants: dict[str, Formula] = dict(zip(names.split(), ours, strict=False))
                return routine, constants | ({"KA": 1 / Name("MAT")} if depot else {})
        rates = Graph(system.rewritten(lambda formula: rewrite(formula, elementary))).rate_constants
        if rates is None:
            return _DIFFERENTIAL, {}
        numbers = {name: k for k, name in enumerate([None, *program.states])}
        return _GENERAL, {f"K{numbers[a]}T{numbers[b]}": formula_of(rate) for (a, b), rate in rates.items() if a != b}

    def _volume(self) -> Formula | None:
        """The scale of the central compartment, if the prediction is its concentration."""
        match self.program.system.prediction:
            case Apply("/", (Name("CENTRAL"), Name("VC") as volume)):
                return volume
            case Apply("*", (Number() as scale, Apply("/", (Name("CENTRAL"), Name("VC") as volume)))):
                return volume / scale
        return None

    def _error(self, terms: Mapping[str | None, Formula]) -> None:
        program = self.program
        measured = mean = self.mean()
        for k, factor in enumerate(terms.values(), 1):
            measured += factor * Name(f"eps{k}")
        if not program.censored:
            self.assign("Y", measured)
            return
        self.references |= {name: f"SIGMA({k},{k})" for k, name in enumerate(terms, 1) if name}
        self.assign(self.name("sd"), apply("SQRT", program.statistics.variance))
        self.references["limit"] = "LLOQ"
        below = apply("PHI", (Name("limit") - mean) / Name("sd"))
        if program.model.data.blq == "M4" and program.model.error.form != "LTBS":
            negative = apply("PHI", -mean / Name("sd"))
            below = (below - negative) / (1 - negative)
        censored, observed = (self.assignment("  Y", self.expression(y)) for y in (below, measured))
        self.lines += ["IF (BLQ == 1) THEN", "  F_FLAG = 1", censored, "ELSE", "  F_FLAG = 0", observed, "ENDIF"]

    def _theta(self, name: str) -> str:
        theta, value = self.program.statistics.thetas[name], self.program.start(name, nonzero=True)
        if abs(value) >= _INFINITE:
            cannot(self.TARGET, f"{name} = {value:g}, as a theta must be below a million", "change the units")
        lower, upper = (
            self.number(x) if isfinite(x) and abs(x) < _INFINITE else "" for x in (theta.lower, theta.upper)
        )
        if name in self.program.fixed or not (lower or upper):
            return f"$THETA {self._element(name)}"
        return f"$THETA ({lower or '-INF'}, {self.number(value)}{', ' * bool(upper)}{upper}) ; {_label(name)}"

    def _omegas(self) -> Iterator[str]:
        for block in self.program.blocks:
            size, fixed = len(block.parameters), self.program.is_fixed(block, self.TARGET)
            if size == 1 and block.level == "IIV":
                yield f"$OMEGA {self._element(block.elements[0])}"
                continue
            yield f"$OMEGA BLOCK({size}){' FIX' * fixed}"
            yield from (f"  {self._element(name).replace(' FIX', '')}" for name in block.elements)
            yield from [f"$OMEGA BLOCK({size}) SAME"] * (len(self.program.occasions_of(block)) - 1)
        if not self.program.blocks:
            yield "$OMEGA 0 FIX"

    def _element(self, name: str) -> str:
        value = self.number(self.program.start(name, nonzero=True))
        return f"{value}{' FIX' * (name in self.program.fixed)} ; {_label(name)}"


def _label(name: str) -> str:
    return name.encode("ascii", "backslashreplace").decode().replace("\\", "_")[:100]


def _wrapped(line: str, mark: str = "") -> str:
    lines = textwrap.wrap(line, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return f"{mark}\n".join(lines)
