"""A Gaussian process whose prior mean is a bowl, and the improvement that it expects of new settings.

    cost × scale = |x|² + constant + tilt + change of curvature + Matérn + noise

The tilt moves the bowl's floor, so a few trials find a valley that is not where the prior put it. A handful
of trials cannot settle the scale, the roughness or how much each setting matters, so these are averaged over,
each by its evidence. The process is scikit-learn's: Optuna's needs torch, which the driver does not load.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr
from sklearn import config_context
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct, Matern
from threadpoolctl import ThreadpoolController

from search_spaces.encoding import Array

_TILT, _CURVATURE = 0.6, 0.3  # standard deviations
_SIDE_WEIGHT = 0.8  # of each setting but the first, which is the rate if that is searched
_WEIGHT_CHANGES = (0.35, 1.8)
_SCALES, _SCALE_SPREAD = np.exp(np.linspace(-3, 2.5, 12)), 1.2
_EXPLORATION = 0.75  # budgets are short, so there is little time to profit from a long shot
_MOST_ROWS = 300  # trials times models that predict, which bounds a proposal's time
_POOLS = ThreadpoolController()


class _Roughness(NamedTuple):
    height: float
    length: float
    noise: float


_ROUGHNESS = (_Roughness(0.35, 1.0, 0.05), _Roughness(0.14, 1.0, 0.025), _Roughness(0.9, 1.0, 0.15))


@dataclass(frozen=True)
class Observed:
    """Trials that ended. The first `numeric` columns form the bowl, and `settings` groups the columns."""

    places: Array
    costs: Array
    doubts: Array
    numeric: int
    settings: np.ndarray


class _Model:
    def __init__(self, seen: Observed, weights: Array, roughness: _Roughness) -> None:
        self.seen, self.weights, self.roughness = seen, weights, roughness
        self._noise = roughness.noise**2 + seen.doubts**2
        # The posterior mean is linear in the targets, so one fit of both serves every scale.
        targets = np.column_stack([seen.costs, self._bowl(seen.places)])
        self._process = self._fitted(seen.places, targets, self._noise)
        (of_costs, across), (_, of_bowl) = targets.T @ self._process.alpha_
        misfit = _SCALES**2 * of_costs - 2 * _SCALES * across + of_bowl
        scales = (len(seen.costs) - 1) * np.log(_SCALES) - (np.log(_SCALES) / _SCALE_SPREAD) ** 2 / 2
        self.log_evidences: Array = scales - misfit / 2 - np.log(np.diag(self._process.L_)).sum()
        self.log_evidence = float(np.logaddexp.reduce(self.log_evidences))

    def _bowl(self, places: Array) -> Array:
        return np.asarray(np.square(places * self.weights)[:, : self.seen.numeric].sum(axis=1))

    def _fitted(self, places: Array, targets: Array, noise: Array) -> GaussianProcessRegressor:
        polynomial = _TILT**2 * DotProduct(10 / _TILT) + _CURVATURE**2 * DotProduct(1e-5) ** 2
        kernel = polynomial + self.roughness.height**2 * Matern(self.roughness.length, nu=2.5)
        return GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(
            places * self.weights, targets
        )

    def improvements(self, candidates: Array, running: Array, beyond: float) -> Array:
        """For each scale and candidate. A running trial is taken to end as predicted (Kriging believer)."""
        tried = np.vstack([self.seen.places, running])
        places = np.vstack([tried, candidates])
        found, spreads = self._process.predict(places * self.weights, return_std=True)
        spread = spreads[:, 0]
        if len(running):
            noise = np.append(self._noise, [self.roughness.noise**2] * len(running))
            _, spread = self._fitted(tried, np.zeros(len(tried)), noise).predict(
                places * self.weights, return_std=True
            )
        means = _SCALES[:, None] * found[:, 0] + self._bowl(places) - found[:, 1]
        spread = _EXPLORATION * np.maximum(spread[len(tried) :], 1e-6)
        best = means[:, : len(tried)].min(axis=1, keepdims=True) - beyond * _SCALES[:, None]
        lead = (best - means[:, len(tried) :]) / spread
        gain = spread * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi))
        return np.asarray(gain / _SCALES[:, None])


def expected_improvement(seen: Observed, candidates: Array, running: Array, beyond: float = 0.0) -> Array:
    """Return by how much each candidate is expected to pass the best cost so far, less `beyond`."""
    # The trials have the cores, and threads that wait for one are slower than none.
    with _POOLS.limit(limits=1), config_context(assume_finite=True, skip_parameter_validation=True):
        models = sorted(_models(seen), key=lambda model: -model.log_evidence)
        gains, total = np.zeros(len(candidates)), 0.0
        for model in models[: max(2, _MOST_ROWS // len(seen.costs))]:
            chances = np.exp(model.log_evidences - models[0].log_evidence)
            gains += chances @ model.improvements(candidates, running, beyond)
            total += chances.sum()
    return gains / total


def _models(seen: Observed) -> list[_Model]:
    """Those met on one pass of coordinate ascent: the roughness, each setting's weight, the roughness."""
    usual = np.where(seen.settings == 0, 1.0, _SIDE_WEIGHT)
    models = [_Model(seen, usual, roughness) for roughness in _ROUGHNESS]

    def best() -> _Model:
        return max(models, key=lambda model: model.log_evidence)

    for setting in np.unique(seen.settings)[1:]:
        base = best()
        for change in _WEIGHT_CHANGES:
            models.append(
                _Model(seen, base.weights * np.where(seen.settings == setting, change, 1), base.roughness)
            )
    if (base := best()).weights is not usual:
        models += [_Model(seen, base.weights, other) for other in _ROUGHNESS if other != base.roughness]
    return models
