"""A generative model of tables and images."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse, stats
from sklearn.base import ClassNamePrefixFeaturesOutMixin, DensityMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor

from pyroflow.checks import check_count
from pyroflow.estimators.base import MIN_ROWS, Estimator
from pyroflow.estimators.codec import Codec
from pyroflow.estimators.inputs import Covariates, take
from pyroflow.estimators.splits import split_rows
from pyroflow.estimators.tables import checked_table
from pyroflow.inference import autoencoding
from pyroflow.modes import predicting, seeded
from pyroflow.processes.conditionals import centre
from pyroflow.processes.observations import Observations
from pyroflow.processes.posterior import Posterior
from pyroflow.processes.reference import MAX_REFERENCES
from pyroflow.rows import blocks, map_rows, take_rows

CHOICES = {
    "likelihood": ("auto", "bernoulli", "normal", "counts", "flow"),
    "prior": ("normal", "flow"),
    "network": ("dense", "conv"),
}
BLOCK_ENTRIES = 2**22
HELD_OUT_ROWS = 500
IMPUTATIONS = 199  # odd, so that the median is one of them


class _Given(NamedTuple):
    """The user's X as the codec's matrix, and as the model's rows."""

    matrix: np.ndarray
    rows: Observations


class FPAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DensityMixin, Estimator):
    """An :class:`~pyroflow.FPVAE` whose references are the training rows.

    X is a table, with text, dates and gaps as they come, or images ``(n, [channels,] H, W)``.
    Every method that takes X also takes the rows' ``covariates`` and ``exposure`` if ``fit`` did.

    Args:
        likelihood: ``"auto"`` gives 0/1 columns a Bernoulli, text a categorical, and numbers a
            logistic that respects their rounding and any pile-up at a bound. ``"bernoulli"`` reads
            values from 0 to 1 as probabilities. ``"counts"`` is negative binomial. ``"normal"``
            and ``"flow"`` are for continuous numbers.
        prior: ``"flow"`` trains a flow as the prior of u.
        network: ``"conv"`` uses convolutions, for images.
        latent_size: The size of u and z together. The default is 3 more than the number of
            columns, and 40 at most.
        max_steps: The most training steps, rounded up to whole epochs. The default is 35 times the
            root of the number of rows (22 for over 100 columns), from 800 to 20,000.
        random_state: Seeds ``fit`` and every method that draws.
        verbose: Whether to show a progress bar.

    Attributes:
        program_: The fitted :class:`~pyroflow.FPVAE`, on standardised rows.
        references_: The references' positions in the X of ``fit`` or ``set_reference``.
        history_: The training curves.
    """

    def __init__(
        self,
        likelihood: str = "auto",
        *,
        prior: str = "normal",
        network: str = "dense",
        latent_size: int | None = None,
        max_steps: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.likelihood = likelihood
        self.prior = prior
        self.network = network
        self.latent_size = latent_size
        self.max_steps = max_steps
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        covariates: Any = None,
        exposure: Any = None,
        groups: Any = None,
        X_val: Any = None,
        covariates_val: Any = None,
        exposure_val: Any = None,
    ) -> Self:
        """Fit to rows ``X``, given any ``covariates``, and for counts an ``exposure``.

        Stopping and calibration use ``X_val``; or else whole ``groups`` or random rows, which
        then join the references.
        """
        with self._fitting():
            design = self._learn(X, covariates, exposure)
            rows = self._given(X, covariates=covariates, exposure=exposure).rows
            order = torch.randperm(len(rows.x))
            kept, held = split_rows(order, groups, given=X_val is not None)
            kept = kept[torch.randperm(len(kept))]
            if groups is None:  # more would only be lost to training
                kept, held = torch.cat([kept, held[HELD_OUT_ROWS:]]), held[:HELD_OUT_ROWS]
            if len(kept) < 2:
                raise ValueError("groups leaves one row to train on. Pass more groups.")
            held_out = take_rows(rows, held)
            if X_val is not None:
                if (covariates is None, exposure is None) != (
                    covariates_val is None,
                    exposure_val is None,
                ):
                    raise ValueError("Pass covariates_val and exposure_val as X has the others.")
                held_out = self._given(X_val, covariates=covariates_val, exposure=exposure_val).rows
            held_out = take_rows(held_out, torch.randperm(len(held_out.x))[:HELD_OUT_ROWS])
            if self.likelihood == "bernoulli":
                held_out = held_out._replace(
                    x=autoencoding.binarised(held_out.x, torch.rand_like(held_out.x))
                )
            self.program_, self.history_ = autoencoding.train(
                design, take_rows(rows, kept), held_out, self.max_steps, self.verbose
            )
            self.seed_ = self._seed()
            self.surprise_units_ = self._usual_surprise(held_out)
            self.references_ = torch.cat([kept, held])[:MAX_REFERENCES].numpy()
            if len(self.references_) > self.program_.reference.count:
                references = take_rows(rows, torch.tensor(self.references_))
                self.program_.set_reference(*references, calibrate=False)
            if not design.wide:  # so that not even rounding depends on a row's block
                self.program_.double()
        return self

    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> np.ndarray:
        """:meth:`fit`, and the codes of the same rows."""
        given = {name: options.get(name) for name in ("covariates", "exposure")}
        return self.fit(X, y, **options).transform(X, **given)

    def set_reference(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> Self:
        """Model the rows of ``X``, such as a few of a new class, with the networks as they are."""
        check_is_fitted(self)
        rows = self._given(X, covariates=covariates, exposure=exposure).rows
        chosen = torch.randperm(len(rows.x), generator=self._generator(self.seed_))[
            :MAX_REFERENCES
        ].sort()[0]
        self.program_.set_reference(*take_rows(rows, chosen))
        self.references_ = chosen.numpy()
        if len(chosen) >= MIN_ROWS:  # codes now cost more or less; the rows given them do not
            some = take_rows(rows, chosen[:: -(-len(chosen) // HELD_OUT_ROWS)])
            self.surprise_units_[:, 0] = self._usual_surprise(self.program_.conform(*some))[:, 0]
        return self

    def transform(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> np.ndarray:
        """Each row's code: the means of u and then z."""
        codes = [
            self.program_.codes(part.rows).loc for part in self._parts(X, covariates, exposure)
        ]
        return torch.cat(codes).double().numpy()

    @torch.no_grad()
    def inverse_transform(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> Any:
        """The typical row for each code; a 0/1 column gives its probability."""
        check_is_fitted(self)
        codes = torch.tensor(check_array(X, order="C")).to(self.program_.log_bandwidth)
        if codes.shape[1] != (size := self._n_features_out):
            raise ValueError(f"X has {codes.shape[1]} columns. Pass codes of {size}.")
        side = self.program_.conform(*self._side(covariates, exposure, len(codes)))
        u, z = codes.tensor_split([self.program_.u_features], 1)
        with predicting():
            rows = centre(self.program_.decode(u, z, side))
        return self._output(self.codec_.to_matrix(rows, on_grid=False), exact=False)

    @torch.no_grad()
    def score_samples(
        self, X: Any, num_samples: int = 200, *, covariates: Any = None, exposure: Any = None
    ) -> np.ndarray:
        """Each row's log density, with its gaps integrated out, by importance sampling.

        It is a little too low on average, and less so with more ``num_samples``.
        """
        check_count("num_samples", num_samples)
        scores = []
        for part in self._parts(X, covariates, exposure):
            found = self._posterior().log_prob(*self._observed(part.rows), count=num_samples)
            scores.append(found.double().numpy() + self.codec_.log_offset(part.matrix))
        return np.concatenate(scores)

    def score(
        self, X: Any, y: Any = None, *, covariates: Any = None, exposure: Any = None
    ) -> float:
        """The mean log density of the rows."""
        return float(self.score_samples(X, covariates=covariates, exposure=exposure).mean())

    @torch.no_grad()
    def novelty(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> np.ndarray:
        """How strange each row is, in standard deviations of the validation rows.

        It is the larger of how far the code is from the references and how badly it explains the
        row. Unlike the density, it is not fooled by rows that are merely simple. It ignores row
        numbers and regular dates, or every later row would be strange.
        """
        found = []
        for part in self._parts(X, covariates, exposure):
            surprise = self._surprise(part.rows)
            surprise[:, 1] -= self.codec_.log_penalty(part.matrix)
            found.append(surprise)
        usual, spread = self.surprise_units_
        return ((np.concatenate(found) - usual) / spread).max(1)

    @torch.no_grad()
    def parents(
        self, X: Any, k: int = 5, *, covariates: Any = None, exposure: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ``k`` references likeliest to have produced each row: positions and probabilities."""
        found = [
            self._posterior().parents(part.rows, k=k)
            for part in self._parts(X, covariates, exposure)
        ]
        indices, probabilities = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
        return self.references_[indices], probabilities.astype(np.float64)

    @torch.no_grad()
    def sample(
        self,
        n_samples: int = 1,
        random_state: Any = None,
        *,
        like: Any = None,
        spread: float = 0.5,
        smooth: bool = False,
        covariates: Any = None,
        exposure: Any = None,
    ) -> Any:
        """New rows, in the form of the training data.

        Args:
            n_samples: How many.
            random_state: Defaults to the estimator's.
            like: Examples. Sample i is a variation on example i, going round as often as it takes.
            spread: How far a variation strays, as a share of the spread of nearby references.
            smooth: Leave out the decoder's noise, as for images to look at.
            covariates: Those of each sample, or of one for all; with ``like``, the examples'.
            exposure: Likewise.
        """
        check_is_fitted(self)
        check_count("n_samples", n_samples)
        generator, side, examples = self._generator(random_state), Observations(), None
        if like is None:
            side = self._side(covariates, exposure, n_samples)
        else:
            examples = tuple(self._given(like, covariates=covariates, exposure=exposure).rows)
        decoded = self.program_.generate(
            n_samples, *side[1:], like=examples, spread=spread, generator=generator
        )
        with seeded(generator):
            rows = centre(decoded) if smooth else decoded.sample()
        return self._output(self.codec_.to_matrix(rows, on_grid=not smooth), exact=not smooth)

    def impute(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> Any:
        """``X`` with each gap filled by its posterior median, or its likeliest category."""
        filled, categories = [], self._fitted().codec_.categories
        for draws in self._completions(X, covariates, exposure, IMPUTATIONS, self.seed_):
            filled.append(middle := np.median(draws, 0))
            for place, known in categories.items():  # the rare ones have no one value to give
                counts = [(draws[..., place] == k).sum(0) for k in range(max(1, len(known)))]
                middle[:, place] = np.argmax(counts, 0)
        return self._filled(X, np.concatenate(filled))

    def sample_missing(
        self,
        X: Any,
        n_samples: int = 20,
        random_state: Any = None,
        *,
        covariates: Any = None,
        exposure: Any = None,
    ) -> Any:
        """Copies of ``X`` with gaps drawn from their posterior: one array, or DataFrames."""
        check_count("n_samples", n_samples)
        draws = np.concatenate(
            [*self._completions(X, covariates, exposure, n_samples, random_state)], 1
        )
        copies = [self._filled(X, draw) for draw in draws]
        return copies if isinstance(X, pd.DataFrame) else np.stack(copies)

    @torch.no_grad()
    def _surprise(self, rows: Observations) -> np.ndarray:
        rows, own = self._observed(rows)
        hidden = rows.x.index_fill(1, torch.as_tensor(self.codec_.counters), torch.nan)
        return self._posterior().surprise(rows._replace(x=hidden), own).double().numpy()

    def _usual_surprise(self, rows: Observations) -> np.ndarray:
        """``(2, 2)``: the medians of the two costs, and their robust spreads of a nat or more."""
        usual = self._surprise(rows)
        spread = stats.median_abs_deviation(usual, scale="normal")
        return np.array([np.median(usual, 0), np.maximum(spread, 1.0)])

    def _completions(
        self, X: Any, covariates: Any, exposure: Any, count: int, random_state: Any
    ) -> Iterator[np.ndarray]:
        posterior = Posterior(self._fitted().program_, self._generator(random_state))
        for part in self._parts(X, covariates, exposure, copies=count):
            with torch.no_grad():
                rows = posterior.complete(*self._observed(part.rows), count=count)
            drawn = self.codec_.to_matrix(rows, on_grid=True)
            yield np.where(np.isnan(part.matrix), drawn, part.matrix)

    def _learn(self, X: Any, covariates: Any, exposure: Any) -> autoencoding.Design:
        """Check the settings, and set up the conversions."""
        for name, allowed in CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in allowed:
                raise ValueError(f"{name} is {value!r}. Pass one of {allowed}.")
        if self.latent_size is not None:
            check_count("latent_size", self.latent_size, 2)
        if exposure is not None and self.likelihood != "counts":
            raise ValueError(
                'exposure is given, but only counts have one. Use likelihood="counts".'
            )
        self.image_shape_ = shape[1:] if len(shape := _shape(X)) > 2 else None
        if self.network == "conv" and len(shape) not in (3, 4):
            raise ValueError(
                f'X has shape {shape}. For network="conv", pass (n, [channels,] H, W).'
            )
        table = self._table(X, reset=True)
        table = table.toarray() if sparse.issparse(table) else table
        self.codec_ = Codec(table, self.likelihood, pooled=self.image_shape_ is not None)
        self.covariates_ = None if covariates is None else Covariates(covariates)
        self.exposure_unit_ = None if exposure is None else np.median(_exposures(exposure))
        options = self.likelihood, self.network == "conv", self.prior == "flow", self.latent_size
        return autoencoding.Design(
            self.codec_.schema(), self.image_shape_ or table.shape[1:], *options
        )

    def _table(self, X: Any, *, reset: bool = False) -> Any:
        X = X.numpy(force=True) if isinstance(X, Tensor) else X
        if self.image_shape_ is not None:
            if (X := np.asarray(X)).shape[1:] != self.image_shape_:
                raise ValueError(f"X has shape {X.shape}. Pass images of {self.image_shape_}.")
            X = X.reshape(len(X), np.prod(self.image_shape_))
        rows = MIN_ROWS if reset else 1
        return checked_table(self, X, reset=reset, min_rows=rows, accept_sparse="csr")

    def _given(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> _Given:
        table = self._table(X)
        return self._converted(table, self._side(covariates, exposure, table.shape[0]))

    def _converted(self, table: Any, side: Observations) -> _Given:
        matrix = self.codec_.matrix(table.toarray() if sparse.issparse(table) else table)
        return _Given(matrix, side._replace(x=self.codec_.rows(matrix)))

    def _parts(self, X: Any, covariates: Any, exposure: Any, copies: int = 1) -> Iterator[_Given]:
        """``X`` a block at a time, so that memory does not grow with it."""
        count, columns = (table := self._fitted()._table(X)).shape
        side = self._side(covariates, exposure, count)
        for part in blocks(count, max(1, BLOCK_ENTRIES // (columns * copies))):
            matrix, rows = self._converted(take(table, part), take_rows(side, part))
            yield _Given(matrix, self.program_.conform(*rows))

    def _side(self, covariates: Any, exposure: Any, rows: int) -> Observations:
        """Covariates and exposures for so many rows, from as many or from one."""
        for name, value, learned in (
            ("covariates", covariates, self.covariates_),
            ("exposure", exposure, self.exposure_unit_),
        ):
            if (value is None) != (learned is None):
                state, remedy = (
                    ("with", "Pass that") if value is None else ("without", "Leave that out")
                )
                raise ValueError(f"The model is fitted {state} {name}. {remedy}.")
        side = Observations(
            None,
            None if self.covariates_ is None else self.covariates_(covariates),
            None
            if exposure is None
            else torch.tensor(_exposures(exposure) / self.exposure_unit_).float(),
        )
        for name, part in zip(side._fields, side, strict=True):
            if part is not None and len(part) not in (1, rows):
                raise ValueError(f"{name} has {len(part)} rows. Pass {rows}, or one for all.")
        return map_rows(lambda part: part.expand(rows, *part.shape[1:]), side)

    def _observed(self, rows: Observations) -> tuple[Observations, Tensor]:
        """The rows as the decoder scores them, and which reference each one is."""
        own = self.program_.calibrated_prior().own(rows.x)
        if self.likelihood == "bernoulli":
            uniform = torch.rand(rows.x.shape[1], generator=self._generator(self.seed_))
            rows = rows._replace(
                x=autoencoding.binarised(rows.x, uniform.to(rows.x).repeat(len(rows.x), 1))
            )
        return rows, own

    def _output(self, matrix: np.ndarray, *, exact: bool) -> Any:
        if self.image_shape_ is not None:
            return matrix.reshape(len(matrix), *self.image_shape_)
        return self.codec_.table(matrix, exact=exact)

    def _filled(self, X: Any, matrix: np.ndarray) -> Any:
        if self.image_shape_ is not None or sparse.issparse(X):
            return self._output(matrix, exact=True)
        table = X if isinstance(X, pd.DataFrame) else np.asarray(self._table(X))
        return self.codec_.fill(table, matrix, self.columns_)

    def _posterior(self) -> Posterior:
        """With the same noise each time, so that a row always gets the same answer."""
        return Posterior(self.program_, self._generator(self.seed_))

    def _generator(self, random_state: Any = None) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed(random_state))

    def _fitted(self) -> Self:
        check_is_fitted(self)
        return self

    @property
    def _n_features_out(self) -> int:
        return self.program_.u_features + self.program_.z_features

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "references_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.likelihood != "flow"
        tags.input_tags.sparse = tags.input_tags.string = tags.input_tags.categorical = True
        return tags


def _shape(X: Any) -> tuple[int, ...]:
    return tuple(X.shape if hasattr(X, "shape") else np.asarray(X, dtype=object).shape)


def _exposures(exposure: Any) -> np.ndarray:
    values = check_array(np.atleast_1d(exposure), ensure_2d=False, input_name="exposure")
    if values.size != len(values) or values.min() <= 0:
        raise ValueError("exposure must be one number above 0 for each row.")
    return values.ravel().astype(np.float64)
