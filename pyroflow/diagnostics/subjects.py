"""Programs, estimators and MCMC runs behind one interface: what they say about given rows."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.distributions import Delta
from pyro.infer import MCMC
from pyro.poutine import trace
from pyro.poutine.indep_messenger import IndepMessenger
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyroflow.estimators import FlowDensity, FPAutoencoder
from pyroflow.estimators.base import Estimator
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
from pyroflow.rows import named_tensors, row_keys, take_rows
from pyroflow.training.layout import quietly, sample_sites
from pyroflow.training.programs import arguments

WEIGHED_ROWS = 100


class Moments(NamedTuple):
    """The posterior means and variances of each row's latents, ``(N, D)``."""

    loc: Tensor
    variance: Tensor


class Subject:
    """A fitted model and some rows. What does not apply to a model is empty or ``None``."""

    rows: int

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
            fitted = fitted.kernel.model, _ChainGuide(fitted)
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

    def probabilities(self, site: Site) -> np.ndarray:
        """``(N, classes)`` for a site of labels."""
        return np.stack([(site.draws == k).mean(0) for k in range(site.classes or 0)], -1)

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
        self.held_out = predictor(self.fitted, data, self.options.get("parallel"))
        self.rows = self.held_out.batches.rows or 0
        process = getattr(self.fitted, "process", self.fitted)
        self.process: Any = process if isinstance(process, ReferenceProcess | ResidualFNP) else None

    def some(self, most: int) -> Subject:
        batches = self.held_out.batches
        if batches.loader is not None:
            return ProgramSubject(self.fitted, next(batches.in_order(most)), None, self.options)
        index = torch.linspace(0, self.rows - 1, min(most, self.rows)).long()
        return ProgramSubject(self.fitted, take_rows(batches.data, index), None, self.options)

    def log_density(self, num_samples: int) -> np.ndarray:
        return self.held_out.log_likelihood(num_samples).scores.double().numpy(force=True)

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
        self.is_fnp = isinstance(self.fitted, FNPEstimator)

    def log_density(self, num_samples: int) -> np.ndarray:
        return self.fitted.log_prob(self.X, self.y)

    def replicates(self, num_samples: int) -> dict[str, Site]:
        predictive.check_entries(np.size(self.y), num_samples)
        draws = self.fitted.sample(self.X, num_samples, _seed())
        if is_classifier(self.fitted):
            classes = self.fitted.classes_
            observed = self.fitted._convert_y(self.y, self.rows).numpy()
            return {"y": Site(classes.searchsorted(draws), [ROW], observed, len(classes))}
        observed = self.fitted._target_matrix(self.y, self.rows).reshape(draws.shape[1:])
        return {"y": Site(draws, [ROW, "column"][: observed.ndim], observed)}

    def latent_groups(self, num_samples: int) -> dict[str, dict[str, Site]]:
        if not hasattr(self.fitted, "sample_functions"):
            return {}
        draws = self.fitted.sample_functions(self.X, num_samples, _seed())
        return {"posterior": {"f": Site(draws, [ROW, "column"][: draws.ndim - 1])}}

    def probabilities(self, site: Site) -> np.ndarray:
        return self.fitted.predict_proba(self.X)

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
                observed = self.fitted._observed(self._given.rows)[0].x.numpy()
            draws = np.stack([self._autoencoder_draw() for _ in range(num_samples)])
        else:
            observed = self.fitted._points(self.X).numpy()
            draws = self.fitted.sample(num_samples * self.rows, _seed())
        observed = observed.reshape(shape if len(shape) > 2 else (self.rows, -1))
        dims = ["column"] if observed.ndim == 2 else [f"x_dim_{k}" for k in range(len(shape) - 1)]
        return {"x": Site(draws.reshape(num_samples, *observed.shape), [ROW, *dims], observed)}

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
        rows, own = self.fitted._observed(take_rows(self._given.rows, slice(WEIGHED_ROWS)))
        found = self.fitted._posterior().draws(rows, 48 * -(-num_samples // 48), own)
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


class _ChainGuide:
    """A guide that proposes one of an MCMC run's draws."""

    def __init__(self, run: MCMC) -> None:
        self.samples = run.get_samples()
        with quietly():
            self.sites = sample_sites(trace(run.kernel.model).get_trace(*run._args, **run._kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        index = int(torch.randint(len(next(iter(self.samples.values()))), ()))
        for name, values in self.samples.items():
            site = self.sites[name]
            with ExitStack() as plates:  # so that the training rows' own latents are known as such
                for frame in site["cond_indep_stack"]:
                    if frame.vectorized:
                        plates.enter_context(IndepMessenger(frame.name, frame.size, frame.dim))
                pyro.sample(name, Delta(values[index], event_dim=site["fn"].event_dim))


def _arrays(sites: dict[str, Site]) -> dict[str, Site]:
    def array(value: Any) -> Any:
        return value.numpy(force=True) if isinstance(value, Tensor) else value

    return {name: Site(*map(array, site)) for name, site in sites.items()}


def _rows(value: Any, index: np.ndarray, rows: int) -> Any:
    if not np.ndim(value) or np.shape(value)[0] != rows:
        return value
    return [value[i] for i in index] if isinstance(value, list | tuple) else take(value, index)


def _among(rows: Any, references: Any) -> Tensor:
    def keys(data: Any) -> Any:
        return sum(row_keys(part) for _, part in named_tensors("", data))

    return torch.isin(keys(rows), keys(references))


def _seed() -> int:
    return int(torch.randint(2**31 - 1, ()))
