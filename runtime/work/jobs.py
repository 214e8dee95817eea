"""What workers do. A job is a small value, and its result depends on it and the study alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from subprocess import SubprocessError
from typing import Protocol, TypeVar

from mflc.compiler.model import Model
from mflc.compiler.writer import write
from mflc.grammar.arguments import refuse
from mflc.runtime.data.study import Study
from mflc.runtime.fitting import estimation
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.search import Proposal, failed
from mflc.runtime.storage import Record, decode_estimate, encode_estimate, estimate_digest

T = TypeVar("T")


class Job(Protocol[T]):
    """Define it in the runtime, so that a cluster's workers can import it and the digest of the code covers it."""

    def run(self, study: Study) -> T: ...

    def identity(self) -> Sequence[object]:
        """All else that the result depends on, fit for JSON."""

    def describe(self) -> Record:
        """What a reader of the journal needs beside the result."""

    def encode(self, result: T) -> Record: ...

    def decode(self, record: Record) -> T: ...


class RecordJob:
    """The base of a job whose result is a record already."""

    def encode(self, result: Record) -> Record:
        return result

    def decode(self, record: Record) -> Record:
        return record


@dataclass(frozen=True)
class Fitting:
    model: Model
    evaluate: bool = False

    def run(self, study: Study) -> Estimate:
        return (estimation.evaluate if self.evaluate else estimation.estimate)(self.model, study)

    def identity(self) -> Sequence[object]:
        return write(self.model), self.evaluate

    def describe(self) -> Record:
        return {"model": write(self.model), "evaluate": self.evaluate}

    def encode(self, result: Estimate) -> Record:
        return encode_estimate(result)

    def decode(self, record: Record) -> Estimate:
        return decode_estimate(record, self.model)


@dataclass(frozen=True)
class Candidate:
    """A fit in a search. If it fails, the search goes on and lists the cause."""

    proposal: Proposal

    @cached_property
    def _text(self) -> str:
        return write(self.proposal.model)

    def run(self, study: Study) -> Estimate:
        proposal = self.proposal
        try:
            return estimation.estimate(proposal.model, study, proposal.parents, proposal.effort)
        except (MemoryError, OSError, SubprocessError) as error:  # the machine's fault must not decide the winner
            refuse("machine", f"a fit was stopped by this machine: {type(error).__name__} {error}".strip(), None)
        except Exception as error:
            return failed(proposal.model, error, study.n_subjects, study.n_observations)

    def identity(self) -> Sequence[object]:
        return self._text, self.proposal.effort, *map(estimate_digest, self.proposal.parents)

    def describe(self) -> Record:
        p = self.proposal
        return {"model": self._text, "step": p.step, "layer": p.layer, "effort": p.effort}

    def encode(self, result: Estimate) -> Record:
        return encode_estimate(result)

    def decode(self, record: Record) -> Estimate:
        return decode_estimate(record, self.proposal.model)
