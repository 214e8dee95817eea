"""Prints the checks of docs/resampling.md: a bootstrap's optima, and the false alarms of `influence`."""

import click
import numpy as np
import pandas as pd

import mflc
from benchmarks.shared import dataset, reference_option
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.standard import of_subjects

START = "ROUTE(ORAL)"
MODELS = (
    ("warfarin_pk", START, 1000),
    ("warfarin_pk", "ROUTE(ORAL); LAGTIME(ON); IIV([CL, VC, MAT, MDT], EXP)", 100),
    ("phenobarbital", "ROUTE(IV); COVARIATE([CL, VC], WT, POW)", 100),
    ("theophylline", "ROUTE(ORAL); PERIPHERALS(1); ERROR(COMBINED)", 100),
)

main = click.Group(help=__doc__)


@main.command()
@reference_option
def optima(reference):
    """The full fit starts from the data alone, with restarts, as `mflc fit` would on a file of that sample."""
    for name, spec, samples in MODELS:
        fit = mflc.fit(spec, dataset(reference, name))
        result, study = mflc.bootstrap(fit, samples=samples), fit.study
        model = mflc.compile(spec).model()
        drawn = (np.array([study.ids.index(i) for i in result.ids(k + 1)]) for k in range(samples))
        full = [estimation.estimate(model, of_subjects(study, subjects)[0]).ofv for subjects in drawn]
        gaps = result.samples["ofv"] - full
        print(
            f"{name}, {spec}: restarts {result.options['restarts']}; of {samples}, {(gaps > 0.1).sum()} end higher and "
            f"{(gaps < -0.1).sum()} lower by over 0.1; from {gaps.min():+.3f} to {gaps.max():+.3f}",
            flush=True,
        )


@main.command()
@reference_option
@click.option("--studies", default=40, show_default=True)
def alarms(reference, studies):
    """How often a subject is marked in a study that follows the model, and if one whose dose is misrecorded is."""
    data = pd.read_csv(dataset(reference, "warfarin_pk"))
    fit, marks = mflc.fit(START, data), []
    for _, drawn in mflc.simulate(fit, replicates=studies).table.groupby("REP"):
        data.loc[fit.study.lines[fit.study.records["scored"]] - 1, "DV"] = drawn.DV.to_numpy()
        clean = mflc.influence(START, data)
        planted = mflc.influence(START, data.assign(AMT=data.AMT / (1 + 4 * (data.ID == 20))), ids=[20])
        marks.append([bool(ids) for r in (clean, planted) for ids in (r.influential, r.outlying)])
    print(f"of {studies} studies, influential and outlying; then the same of the planted one: {np.sum(marks, axis=0)}")


if __name__ == "__main__":
    main()
