"""How sure a search's choice is, by the BIC of the models that it fitted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import exp, fsum, isfinite
from typing import TYPE_CHECKING, Any

from mflc.compiler.summary import change, features_of

if TYPE_CHECKING:
    from mflc.results.fits import Fit

NEAR_TIE = 2.0  # in BIC: the winner is less than e times as likely


def share(weight: float) -> str:
    return "over 99%" if weight > 0.99 else "under 1%" if weight < 0.01 else f"{weight:.0%}"


@dataclass(frozen=True, eq=False)
class Certainty:
    ranking: Sequence[Fit]  # each distinct model once, the winner first

    @cached_property
    def weights(self) -> dict[Fit, float]:
        """exp(-BIC/2), scaled to add up to 1. Screened fits count, as leaving them out would flatter the winner."""
        fits = [fit for fit in self.ranking if isfinite(fit.bic)]
        least = min((fit.bic for fit in fits), default=0.0)
        odds = {fit: exp((least - fit.bic) / 2) for fit in fits}
        total = fsum(odds.values())
        return {fit: x / total for fit, x in odds.items()}

    @property
    def weight(self) -> float | None:
        """The winner's."""
        return self.weights.get(self.ranking[0])

    @cached_property
    def near_ties(self) -> tuple[Fit, ...]:
        """Also those below the winner, which a test or the strictness has ruled out."""
        winner, *others = self.ranking
        return tuple(sorted((fit for fit in others if fit.bic < winner.bic + NEAR_TIE), key=lambda fit: fit.bic))

    @cached_property
    def features(self) -> dict[str, float]:
        """For each feature in which the models differ, the weight of those that have it; heaviest first."""
        shares: dict[str, list[float]] = {}
        for fit, weight in self.weights.items():
            for feature in features_of(fit.model):
                shares.setdefault(feature, []).append(weight)
        sums = {feature: min(fsum(parts), 1.0) for feature, parts in shares.items() if len(parts) < len(self.weights)}
        return dict(sorted(sums.items(), key=lambda item: (-item[1], item[0])))

    def to_dict(self) -> dict[str, Any]:
        winner = self.ranking[0]
        ties = [
            {"description": fit.description, "change": change(winner.model, fit.model), "status": fit.status}
            | {"dbic": fit.bic - winner.bic, "weight": self.weights[fit]}
            for fit in self.near_ties
        ]
        screened = fsum(weight for fit, weight in self.weights.items() if fit.screened)
        return {"weight": self.weight, "screened_weight": screened, "near_ties": ties, "features": self.features}

    def __str__(self) -> str:
        if self.weight is None or len(self.weights) < 2:
            return "Only one model could be fitted, so there was no choice." if self.weights else "No model has a fit."
        ties = [
            f"{tie['change']} ({tie['dbic']:+.2f}{', screened' * (tie['status'] == 'screened')})"
            for tie in self.to_dict()["near_ties"]
        ]
        more = [f"and {len(ties) - 5} more"] * (len(ties) > 5)
        head = f"The chosen model has {share(self.weight)} of the BIC weight of the {len(self.weights)} models."
        if not ties:
            return f"{head} No other comes within {NEAR_TIE:g} of its BIC."
        return "\n  ".join([f"{head} Near ties, with their dBIC:", *ties[:5], *more])
