"""The estimators as subjects of the diagnostics."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import is_classifier
from torch import Tensor

from pyroflow.core.modes import predicting
from pyroflow.core.rows import row_keys, take_rows
from pyroflow.diagnostics.subject import (
    WEIGHED_ROWS,
    Masses,
    Subject,
    among,
    by_content,
    moments_of,
)
from pyroflow.estimators.base import check_rows
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.nn.support import Support
from pyroflow.processes.referencing import Connectivity
from pyroflow.programs.predictive import Sites, check_entries
from pyroflow.programs.readings import ROW, Site, is_angle
from pyroflow.tables.frames import as_pandas, take


class EstimatorSubject(Subject):
    takes: tuple[str, ...] = ()
    checked_groups: Collection[str] = ("predictions",)

    def __init__(self, fitted: Any, X: Any, y: Any, options: dict[str, Any]) -> None:
        super().__init__(fitted, as_pandas(X), as_pandas(y), options)
        self.options.pop("parallel", None)
        if unknown := self.options.keys() - {*self.takes}:
            raise TypeError(f"A {type(self.fitted).__name__} takes no {sorted(unknown)}.")
        self.options = {name: as_pandas(value) for name, value in self.options.items()}
        self.rows = np.shape(self.X)[0]
        if self.y is not None:
            check_rows(self.y, self.rows)

    def some(self, most: int) -> Subject:
        given = self.X, self.y, *(self.options[name] for name in sorted(self.options))
        tables = (part for t in given for part in (t.values() if isinstance(t, dict) else [t]))
        by_row = [table for table in tables if np.shape(table)[:1] == (self.rows,)]
        keys = sum((2 * place + 1) * _keys(table) for place, table in enumerate(by_row))
        index = by_content(np.asarray(keys), most)
        options = {name: _rows(value, index, self.rows) for name, value in self.options.items()}
        parts = (_rows(part, index, self.rows) for part in (self.X, self.y))
        return type(self)(self.fitted, next(parts), next(parts), options)

    def labels(self) -> dict[str, Any]:
        schema = self.fitted.schemas_["y" if hasattr(self.fitted, "predict") else "X"]
        columns = [
            c.name for c in schema.columns if c.support or isinstance(self, AutoencoderSubject)
        ]
        return super().labels() | {
            "column": columns if schema.has_names else None,
            "class": getattr(self.fitted, "classes_", None),
        }

    def groups(self, names: Collection[str], num_samples: int) -> dict[str, Sites]:
        """The rows are new to the model, so its predictions are the posterior predictive."""
        posterior, targets = self._draws(num_samples, "posterior" in names)
        has_data = any(site.observed is not None for site in targets.values())
        found = {"posterior": posterior, "predictions": targets}
        found["posterior_predictive"] = targets if has_data else {}
        return {name: sites for name, sites in found.items() if name in names}

    def _draws(self, count: int, with_latents: bool) -> tuple[Sites, Sites]:
        raise NotImplementedError

    @cached_property
    def _inputs(self) -> Any:
        return self.fitted.model_inputs(self.X, **self.options)


class Supervised(EstimatorSubject):
    def log_density(self, num_samples: int) -> np.ndarray:
        return self.fitted.log_prob(self.X, self.y)

    def masses(self) -> Masses | None:
        if is_classifier(self.fitted):
            return Masses(True, True)
        return _masses(self.fitted.support_, self.fitted.model_targets(self.y, self.rows))

    def _numbers(self, draws: np.ndarray) -> Site:
        observed = None
        if self.y is not None:
            observed = self.fitted.model_targets(self.y, self.rows).numpy().reshape(draws.shape[1:])
        return Site(draws, [ROW, "column"][: draws.ndim - 1], observed)


class FNPSubject(Supervised):
    def _draws(self, count: int, with_latents: bool) -> tuple[Sites, Sites]:
        fitted, of_classes = self.fitted, is_classifier(self.fitted)
        if of_classes and not with_latents:  # each draw's probabilities can be many
            positions = fitted.classes_.searchsorted(fitted.sample(self.X, count, _seed()))
            return {}, {"y": self._labels(positions)}
        size = len(fitted.classes_) if of_classes else math.prod(fitted.target_shape_)
        check_entries(self.rows * size, count)
        latents, y = fitted.draw(self.X, count)
        if of_classes:
            return {"p": Site(latents["p"], [ROW, "class"])}, {"y": self._labels(y)}
        return {"f": Site(latents["f"], (site := self._numbers(y)).dims)}, {"y": site}

    def _labels(self, positions: np.ndarray) -> Site:
        observed = None if self.y is None else self.fitted.model_targets(self.y, self.rows).numpy()
        return Site(positions, [ROW], observed, self.fitted.predict_proba(self.X))

    def connectivity(self) -> Connectivity | None:
        return self.fitted.program_.connectivity(self._inputs)

    def among_references(self) -> Tensor | None:
        return among(self._inputs, self.fitted.program_.reference.rows)


class FlowRegressorSubject(Supervised):
    def _draws(self, count: int, with_latents: bool) -> tuple[Sites, Sites]:
        latents, y = _flow_draws(self.fitted, self.X, self.rows, count)
        return latents, {"y": self._numbers(y)}

    def flows(self) -> list[FlowDistribution]:
        return [self.fitted.density_.given(self._inputs)]


class Unsupervised(EstimatorSubject):
    def _site(self, draws: np.ndarray, observed: np.ndarray, angles: bool = False) -> Site:
        shape = np.shape(self.X)
        observed = observed.reshape(shape if len(shape) > 2 else (self.rows, -1))
        dims = ["column"] if observed.ndim == 2 else [f"x_dim_{k}" for k in range(len(shape) - 1)]
        return Site(draws.reshape(-1, *observed.shape), [ROW, *dims], observed, angles=angles)


class FlowDensitySubject(Unsupervised):
    def log_density(self, num_samples: int) -> np.ndarray:
        return self.fitted.score_samples(self.X)

    def masses(self) -> Masses | None:
        return _masses(self.fitted.support_, self._inputs.flatten(1))

    def _draws(self, count: int, with_latents: bool) -> tuple[Sites, Sites]:
        latents, x = _flow_draws(self.fitted, self.rows, self.rows, count)
        return latents, {"x": self._site(x, self._inputs.numpy(), is_angle(self.fitted.density_))}

    def flows(self) -> list[FlowDistribution]:
        return [self.fitted.density_.given(None)]


class AutoencoderSubject(Unsupervised):
    takes = "covariates", "exposure"
    checked_groups = "posterior", "predictions"

    def log_density(self, num_samples: int) -> np.ndarray:
        return self.fitted.score_samples(self.X, num_samples, **self.options)

    def masses(self) -> Masses | None:
        if (likelihood := self.fitted.likelihood) != "auto":
            return Masses(*[likelihood in ("bernoulli", "counts")] * 2)
        schema = self.fitted.schemas_["X"]
        if not any(column.support for column in schema.columns):
            return Masses(True, True)
        return _masses(schema.support, schema.supported(self._inputs[0]))

    @torch.no_grad()
    def groups(self, names: Collection[str], num_samples: int) -> dict[str, Sites]:
        vae, (observed, rows) = self.fitted.program_, self._inputs
        check_entries(observed.size + self.rows * (vae.u_features + vae.z_features), num_samples)

        def drawn(distributions: Any) -> Sites:
            each = [self.fitted.codec_.to_matrix(d.sample(), drawn=True) for d in distributions]
            return {"x": self._site(np.stack(each), observed)}

        codes = vae.codes(rows)
        latents = torch.distributions.Normal(codes.loc, codes.variance.sqrt()).sample(
            (num_samples,)
        )
        u, z = latents.tensor_split([vae.u_features], -1)
        named = {"u": u, "z": z}.items()
        found = {"posterior": {n: Site(v.numpy(), [ROW, f"{n}_dim_0"]) for n, v in named}}
        found["predictions"] = drawn(vae.generate(self.rows, *rows[1:]) for _ in range(num_samples))
        if "posterior_predictive" in names:
            with predicting():
                pairs = zip(u, z, strict=True)
                found["posterior_predictive"] = drawn(
                    vae.decode(*pair, rows._replace(x=None)) for pair in pairs
                )
        return found

    def log_weights(self, num_samples: int) -> Tensor | None:
        some = take_rows(self._inputs[1], slice(WEIGHED_ROWS))
        return self.fitted.log_weights(some, 48 * math.ceil(num_samples / 48))

    def own_latents(self, posterior: Sites) -> Any:
        return moments_of(posterior.values())

    def among_references(self) -> Tensor | None:
        return self.fitted.program_.calibrated_prior().own(self._inputs[1].x) >= 0

    def flows(self) -> list[FlowDistribution]:
        vae, rows = self.fitted.program_, take_rows(self._inputs[1], slice(WEIGHED_ROWS))
        prior = vae.calibrated_prior()
        with predicting():
            parts = prior.of_u(), vae.decode(*prior.split(vae.codes(rows).loc), rows)
        return [part for part in parts if isinstance(part, FlowDistribution)]


def _flow_draws(fitted: Any, given: Any, rows: int, count: int) -> tuple[Sites, np.ndarray]:
    """A flow's only latent is the source point z, which decides the value."""
    check_entries(rows * fitted.density_.flow.space.size, count)
    latents, values = fitted.draw(given, count, _seed())
    return {"z": Site(latents["z"], [ROW, "z_dim_0"])}, values


def _masses(support: Support, values: Tensor) -> Masses:
    surely = support.is_mass(values)
    possibly = surely | (support.step > 0) | values.isnan()
    return Masses(surely.numpy(), possibly.numpy(), support.unit.numpy())


def _seed() -> int:
    return int(torch.randint(2**31 - 1, ()))


def _keys(table: Any) -> np.ndarray:
    """A hash of each row."""
    if sparse.issparse(table):
        table = table @ np.random.default_rng(0).random((table.shape[1], 1))
    if not isinstance(table, pd.DataFrame | pd.Series):
        table = np.asarray(table)
        if table.dtype.kind in "biuf":
            return row_keys(torch.tensor(table.astype(np.float32))).numpy()
        table = pd.DataFrame(table)
    return pd.util.hash_pandas_object(table, index=False).to_numpy().view(np.int64)


def _rows(value: Any, index: np.ndarray, rows: int) -> Any:
    if isinstance(value, dict):
        return {name: _rows(part, index, rows) for name, part in value.items()}
    if not np.ndim(value) or np.shape(value)[0] != rows:
        return value
    return take(value, index)
