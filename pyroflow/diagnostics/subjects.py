"""Programs, estimators and MCMC runs behind one interface: what they say about given rows."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro import poutine
from pyro.infer import MCMC
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.utils.data import DataLoader

from pyroflow.diagnostics.chains import ChainProgram
from pyroflow.estimators import FlowDensity, FPAutoencoder
from pyroflow.estimators.base import Estimator, check_rows
from pyroflow.estimators.fnp_estimator import FNPEstimator
from pyroflow.estimators.inputs import take
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.matching import innermost
from pyroflow.inference import predictive
from pyroflow.inference.likelihood import predictor
from pyroflow.inference.predictive import ROW, Site
from pyroflow.modes import predicting
from pyroflow.processes.fpvae import FPVAE
from pyroflow.processes.observations import Observations
from pyroflow.processes.process import Connectivity, ReferenceProcess
from pyroflow.processes.residual.program import ResidualFNP
from pyroflow.rows import as_tensors, map_rows, mostly_distinct, named_tensors, row_keys, take_rows
from pyroflow.training.programs import arguments, trace

WEIGHED_ROWS = 100


class Moments(NamedTuple):
    """The posterior means and variances of each row's latents, ``(N, D)``."""

    loc: Tensor
    variance: Tensor


class Subject:
    """A fitted model and some rows. What does not apply to a model is empty or ``None``."""

    rows: int
    rise = 0.0  # how much the mean log density rose between half of its draws and all

    def __init__(self, fitted: Any, X: Any, y: Any, options: dict[str, Any]) -> None:
        self.fitted, self.X, self.y, self.options = fitted, X, y, options

    @staticmethod
    def of(fitted: Any, X: Any, y: Any, **options: Any) -> "Subject":
        if X is None:
            raise TypeError("X is None. Pass rows, if you can ones that the model has not seen.")
        if isinstance(fitted, Estimator):
            check_is_fitted(fitted)
            unsupervised = isinstance(fitted, FlowDensity | FPAutoencoder)
            if (y is None) != unsupervised:
                rule = "takes no y" if unsupervised else "needs y too"
                raise ValueError(f"A {type(fitted).__name__} {rule}.")
            return (Density if unsupervised else Supervised)(fitted, X, y, options)
        if isinstance(fitted, BaseEstimator):
            raise TypeError(
                f"A {type(fitted).__name__} gives no distribution. Pass a pyroflow estimator; for "
                "a Pipeline, its last step and the transformed X."
            )
        if isinstance(fitted, MCMC):
            fitted = ChainProgram(fitted, X if y is None else (X, y))
        return ProgramSubject(fitted, X, y, options)

    def log_density(self, num_samples: int) -> np.ndarray:
        raise NotImplementedError

    def replicates(self, num_samples: int) -> dict[str, Site]:
        """The observed sites, redrawn."""
        raise NotImplementedError

    def some(self, most: int) -> "Subject":
        """The same model with at most so many of the rows, evenly spaced."""
        if self.rows <= most:
            return self
        index = np.linspace(0, self.rows - 1, most).astype(int)
        options = {name: _rows(value, index, self.rows) for name, value in self.options.items()}
        parts = (_rows(part, index, self.rows) for part in (self.X, self.y))
        return type(self)(self.fitted, next(parts), next(parts), options)

    def latent_groups(self, num_samples: int) -> dict[str, dict[str, Site]]:
        """ArviZ's groups other than the posterior predictive."""
        return {}

    def unguided(self) -> list[str]:
        """The global latent sites that the guide lacks."""
        return []

    def log_weights(self, num_samples: int) -> Tensor | None:
        """``(N, S)``, if the log density comes from importance sampling."""
        return None

    def moments(self) -> Moments | None:
        return None

    def connectivity(self) -> Connectivity | None:
        return None

    def among_references(self) -> Tensor | None:
        """Whether each row is one of the references."""
        return None

    def flows(self) -> list[FlowDistribution]:
        return []


class ProgramSubject(Subject):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if unknown := self.options.keys() - {"parallel"}:
            raise TypeError(f"A program takes no {sorted(unknown)}. Pass all its data as X.")
        data = self.X if self.y is None else (self.X, self.y)
        if isinstance(data, DataLoader):  # read once, as it may shuffle
            data = map_rows(lambda *parts: torch.cat(parts), *as_tensors("X", list(data)))
        self.held_out = predictor(self.fitted, data, self.options.get("parallel"))
        self.rows = self.held_out.batches.rows or 0
        process = getattr(self.fitted, "process", self.fitted)
        self.process: Any = process if isinstance(process, ReferenceProcess | ResidualFNP) else None

    def some(self, most: int) -> Subject:
        index = torch.linspace(0, self.rows - 1, min(most, self.rows)).long()
        rows = take_rows(self.held_out.batches.data, index)
        return ProgramSubject(self.fitted, rows, None, self.options)

    def log_density(self, num_samples: int) -> np.ndarray:
        scores, self.rise = self.held_out.log_likelihood(num_samples)
        return scores.double().numpy(force=True)

    def unguided(self) -> list[str]:
        layout, guide = self.held_out.layout, self.held_out.program.guide
        if self.process is not None:
            return []
        with poutine.block():
            guided = trace(guide, self._first(2)).nodes
        shared = (n for n, s in layout.sites.items() if not (s["is_observed"] or layout.row_dim(s)))
        return [name for name in shared if name not in guided]

    def replicates(self, num_samples: int) -> dict[str, Site]:
        return _arrays(predictive.replicate(self.held_out, num_samples))

    def latent_groups(self, num_samples: int) -> dict[str, dict[str, Site]]:
        posterior = _arrays(predictive.posterior(self.held_out, num_samples))
        prior = _arrays(predictive.replicate(self.held_out, num_samples, prior=True, latents=True))
        latents = {name: site for name, site in prior.items() if site.observed is None}
        groups = {"posterior": posterior, "prior": latents}
        groups["prior_predictive"] = {n: site for n, site in prior.items() if n not in latents}
        if unguided := [name for name in latents if name not in posterior]:
            found = _arrays(predictive.replicate(self.held_out, num_samples, latents=True))
            groups["predictions"] = {name: found[name] for name in unguided}
        return groups

    def log_weights(self, num_samples: int) -> Tensor | None:
        if not self.held_out.layout.has_latents or self.held_out.noisy:
            return None
        return self.held_out.log_weights(self._first(WEIGHED_ROWS), num_samples).T

    def moments(self) -> Moments | None:
        if isinstance(self.process, ReferenceProcess) and not isinstance(self.process, FPVAE):
            loc, log_scale = self.process.encode(self._inputs).z.chunk(2, -1)
            return Moments(loc, (2 * log_scale).exp())
        sites = predictive.posterior(self.held_out, 200).values()
        parts = [s.draws.reshape(*s.draws.shape[:2], -1) for s in sites if s.dims[:1] == [ROW]]
        if not parts:
            return None
        variance, loc = torch.var_mean(torch.cat([part.double() for part in parts], -1), 0)
        return Moments(loc, variance)

    def connectivity(self) -> Connectivity | None:
        calibrated = isinstance(self.process, FPVAE) and self.process.calibration.done
        return (
            None if self.process is None or calibrated else self.process.connectivity(self._inputs)
        )

    def among_references(self) -> Tensor | None:
        return None if self.process is None else _among(self._inputs, self.process.reference.rows)

    def flows(self) -> list[FlowDistribution]:
        inner = (innermost(site["fn"]) for site in self.held_out.layout.sites.values())
        return [d for d in inner if isinstance(d, FlowDistribution)]

    def _first(self, rows: int) -> Any:
        return next(self.held_out.batches.in_order(rows))

    @cached_property
    def _inputs(self) -> Any:
        args, kwargs = arguments(self._first(self.rows))
        if isinstance(self.process, FPVAE):
            return Observations(*args, **kwargs).packed
        return args[0] if args else kwargs["x"]


class Supervised(Subject):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.options.pop("parallel", None)
        if self.options:
            raise TypeError(f"A {type(self.fitted).__name__} takes no {sorted(self.options)}.")
        self.rows = np.shape(self.X)[0]
        check_rows(self.y, self.rows)
        self.is_fnp = isinstance(self.fitted, FNPEstimator)

    def log_density(self, num_samples: int) -> np.ndarray:
        return self.fitted.log_prob(self.X, self.y)

    def replicates(self, num_samples: int) -> dict[str, Site]:
        predictive.check_entries(int(np.prod(np.shape(self.y))), num_samples)
        draws = self.fitted.sample(self.X, num_samples, _seed())
        if is_classifier(self.fitted):
            classes = self.fitted.classes_
            observed = self.fitted._convert_y(self.y, self.rows).numpy()
            return {
                "y": Site(
                    classes.searchsorted(draws), [ROW], observed, self.fitted.predict_proba(self.X)
                )
            }
        observed = self.fitted._target_matrix(self.y, self.rows).reshape(draws.shape[1:])
        return {"y": Site(draws, [ROW, "column"][: observed.ndim], observed)}

    def latent_groups(self, num_samples: int) -> dict[str, dict[str, Site]]:
        if not hasattr(self.fitted, "sample_functions"):
            return {}
        draws = self.fitted.sample_functions(self.X, num_samples, _seed())
        return {"posterior": {"f": Site(draws, [ROW, "column"][: draws.ndim - 1])}}

    def connectivity(self) -> Connectivity | None:
        return self.fitted.program_.connectivity(self._inputs) if self.is_fnp else None

    def among_references(self) -> Tensor | None:
        return _among(self._inputs, self.fitted.program_.reference.rows) if self.is_fnp else None

    def flows(self) -> list[FlowDistribution]:
        return [] if self.is_fnp else [self.fitted.density_.given(self.fitted._context(self.X)[:8])]

    @cached_property
    def _inputs(self) -> Tensor:
        return self.fitted.inputs_(self.fitted._checked(self.X)).nan_to_num()


class Density(Subject):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.options.pop("parallel", None)
        self.rows = np.shape(self.X)[0]
        self.is_autoencoder = isinstance(self.fitted, FPAutoencoder)

    def log_density(self, num_samples: int) -> np.ndarray:
        draws = (num_samples,) if self.is_autoencoder else ()
        return self.fitted.score_samples(self.X, *draws, **self.options)

    def replicates(self, num_samples: int) -> dict[str, Site]:
        shape = np.shape(self.X)
        predictive.check_entries(int(np.prod(shape)), num_samples)
        if self.is_autoencoder:
            observed = self._given.matrix
            if self.fitted.likelihood == "bernoulli":
                rows, _ = self.fitted._observed(self._given.rows, self.fitted._posterior())
                observed = rows.x.numpy()
            draws = np.stack([self._autoencoder_draw() for _ in range(num_samples)])
        else:
            observed = self.fitted._points(self.X).numpy()
            draws = self.fitted.sample(num_samples * self.rows, _seed())
        observed = observed.reshape(shape if len(shape) > 2 else (self.rows, -1))
        dims = ["column"] if observed.ndim == 2 else [f"x_dim_{k}" for k in range(len(shape) - 1)]
        draws = draws.reshape(num_samples, *observed.shape)
        angles = not self.is_autoencoder and predictive.is_angle(self.fitted.density_)
        return {"x": Site(draws, [ROW, *dims], observed, angles=angles)}

    def latent_groups(self, num_samples: int) -> dict[str, dict[str, Site]]:
        if (moments := self.moments()) is None:
            return {}
        predictive.check_entries(moments.loc.numel(), num_samples)
        draws = torch.distributions.Normal(moments.loc, moments.variance.sqrt()).sample(
            (num_samples,)
        )
        parts = zip(
            "uz", np.split(draws.numpy(), [self.fitted.program_.u_features], -1), strict=True
        )
        return {"posterior": {name: Site(part, [ROW, f"{name}_dim_0"]) for name, part in parts}}

    def log_weights(self, num_samples: int) -> Tensor | None:
        if not self.is_autoencoder:
            return None
        posterior, some = self.fitted._posterior(), take_rows(self._given.rows, slice(WEIGHED_ROWS))
        rows, own = self.fitted._observed(some, posterior)
        found = posterior.draws(rows, 48 * -(-num_samples // 48), own)
        return torch.cat([draws.fit - draws.cost for draws in found])

    def moments(self) -> Moments | None:
        if not self.is_autoencoder:
            return None
        return Moments(*self.fitted.program_.codes(self._given.rows)[:2])

    def among_references(self) -> Tensor | None:
        if not self.is_autoencoder:
            return None
        return self.fitted.program_.calibrated_prior().own(self._given.rows.x) >= 0

    def flows(self) -> list[FlowDistribution]:
        if not self.is_autoencoder:
            return [self.fitted.density_.given(None)]
        vae, rows = self.fitted.program_, take_rows(self._given.rows, slice(8))
        prior = vae.calibrated_prior()
        with predicting():
            parts = prior.of_u(), vae.decode(*prior.split(vae.codes(rows).loc), rows)
        return [part for part in parts if isinstance(part, FlowDistribution)]

    def _autoencoder_draw(self) -> np.ndarray:
        rows = self.fitted.program_.generate(self.rows, *self._given.rows[1:]).sample()
        return self.fitted.codec_.to_matrix(rows, on_grid=True)

    @cached_property
    def _given(self) -> Any:
        given = self.fitted._given(self.X, **self.options)
        return given._replace(rows=self.fitted.program_.conform(*given.rows))


def _arrays(sites: dict[str, Site]) -> dict[str, Site]:
    def array(value: Any) -> Any:
        return value.numpy(force=True) if isinstance(value, Tensor) else value

    return {name: Site(*map(array, site)) for name, site in sites.items()}


def _rows(value: Any, index: np.ndarray, rows: int) -> Any:
    if not np.ndim(value) or np.shape(value)[0] != rows:
        return value
    return [value[i] for i in index] if isinstance(value, list | tuple) else take(value, index)


def _among(rows: Any, references: Any) -> Tensor | None:
    """Whether each row is a reference; ``None`` if inputs repeat so often that this is chance."""

    def keys(data: Any) -> Any:
        return sum(row_keys(part) for _, part in named_tensors("", data))

    known = keys(references)
    return torch.isin(keys(rows), known) if mostly_distinct(known) else None


def _seed() -> int:
    return int(torch.randint(2**31 - 1, ()))
