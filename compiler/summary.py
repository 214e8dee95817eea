"""A model in a line, and what tells two models apart, for tables and decisions."""

from mflc.compiler.candidates import describe
from mflc.compiler.effects import pairs_in
from mflc.compiler.model import Model, RandomEffects
from mflc.compiler.space import effects_of
from mflc.compiler.statistics import cut_of


def block_text(effects: RandomEffects) -> str:
    """Such as [CL,VC]+[MAT]. A form other than EXP follows its parameter, and a block names the pairs that it lacks."""
    forms = {eta.parameter: f":{eta.form}" for eta in effects.etas if eta.form != "EXP"}
    texts = []
    for block in effects.blocks:
        zeros = ",".join(map("-".join, sorted(pairs_in([block]) - pairs_in(effects.covariances))))
        texts.append(",".join(p + forms.get(p, "") for p in block) + f" without {zeros}" * bool(zeros))
    return f"[{']+['.join(texts)}]"


def parts(model: Model) -> dict[str, str]:
    """By the step that chooses each. A part that the model lacks is empty."""
    return {
        "STRUCTURE": describe(model.structure),
        "IIV": f"IIV {block_text(model.iiv)}",
        "IOV": f"IOV {block_text(model.iov)}" * bool(model.iov.etas),
        "ERROR": "error " + " and ".join(_error(model, dvid) for dvid in model.errors),
        "ALLOMETRY": f"allometry on {model.allometry[0]}" if model.allometry else "",
        "COVARIATE": ", ".join(f"{e.covariate} on {e.parameter} ({e.form})" for e in model.covariates),
    }


def _error(model: Model, dvid: int) -> str:
    error, cut = model.errors[dvid], cut_of(model, dvid)
    extras = [
        *["IIV"] * error.iiv,
        *["time-varying" + (f" at {cut:.4g}" if isinstance(cut, float) else "")] * error.time_varying,
        *["autocorrelated"] * error.autocorrelated,
    ]
    return ", ".join(["own" if error.variance else error.form, *extras]) + f" (DVID {dvid})" * bool(model.other_errors)


def summary(model: Model) -> str:
    return "; ".join(filter(None, parts(model).values()))


def features_of(model: Model) -> tuple[str, ...]:
    """All that a search can choose, as atoms of the language. The time at which an error varies is left out."""
    scaling = [f"ALLOMETRY({model.allometry[0]},{model.allometry[1]:g})"] if model.allometry else []
    # With several outputs, an error form says nothing without its DVID.
    effects = (f for f in effects_of(model) if f.category != "ERROR" or f.arguments[1:] or not model.other_errors)
    return *str(model.structure).split(";"), *map(str, effects), *scaling


def change(before: Model, after: Model) -> str:
    """The parts of `after` that differ."""
    old = parts(before)
    changed = (
        text or f"no {old[step].replace(', ', ' nor ')}" for step, text in parts(after).items() if text != old[step]
    )
    return "; ".join(changed) or "the same model"
