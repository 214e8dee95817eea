"""From a spec's text to a stored search."""

from collections.abc import Sequence
from dataclasses import replace
from math import isfinite

from mflc.api.session import Resources, session
from mflc.compiler.reading.spec import parse_spec
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, in_order
from mflc.inputs.asked import Inputs
from mflc.inputs.loading import Request, check_spec, read_data
from mflc.inputs.suitability import ready_to_search
from mflc.results.fits import Decision, Fit, Run
from mflc.runtime.data.study import Study
from mflc.runtime.ranking import mixed_bic, standing
from mflc.runtime.search import Outcome, Trial, interpret
from mflc.runtime.steps.strategy import develop
from mflc.runtime.work.jobs import Candidate


def pipeline(request: Request, resources: Resources) -> Run:
    tree = parse_spec(request.spec)  # text -> syntax tree
    checked = check_spec(tree, request, fitting=True)  # tree -> search space
    ready = ready_to_search(read_data(checked))  # dataset -> study; the faults of all three are raised together
    inputs = Inputs.of_run(request, ready.space)
    with session(ready, inputs, resources, request.written) as (workers, store):
        search = develop(ready.space, ready.study, resources.progress)  # proposes models, and is sent their fits
        # Each candidate: model -> graph -> kernels -> machine code -> fit
        outcome = interpret(search, lambda proposal: workers.submit(Candidate(proposal)), resources.progress)
        run = ranked(outcome, ready.warnings, ready.study, resources.workers)
        return store(replace(run, spec=request.written, inputs=inputs))  # -> run folder and report


def ranked(outcome: Outcome, warnings: Sequence[Diagnostic], study: Study | None, workers: int | None = None) -> Run:
    if not isfinite(outcome.winner.estimate.ofv):
        refuse("fit-failed", f"no candidate could be fitted: {outcome.winner.estimate.failure}", None)

    def as_fit(t: Trial) -> Fit:
        estimate, place = t.estimate, (t.step, t.proposal.layer, t.proposal.effort == "screen")
        return Fit(estimate, mixed_bic(estimate), estimate.warnings, False, *place, study, workers=workers)

    fits = {trial.estimate: as_fit(trial) for trial in outcome.trials}
    start, *candidates = (fits[t.estimate] for t in outcome.trials for _ in range(t.proposal.replicates))
    ranking = sorted(fits.values(), key=lambda f: (f.estimate is not outcome.winner.estimate, standing(f.estimate)))
    decisions = (
        Decision(d.step, d.path, d.action, d.reason, fits.get(d.trial.estimate) or as_fit(d.trial))
        for d in outcome.decisions
    )
    warnings = in_order((*warnings, *ranking[0].warnings, *outcome.warnings))
    return Run(start, tuple(candidates), tuple(ranking), warnings, tuple(decisions))
