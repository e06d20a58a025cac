"""A generative model of tables and images."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from scipy import stats
from sklearn.base import ClassNamePrefixFeaturesOutMixin, DensityMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor

from pyroflow.core.checks import check_count, check_size
from pyroflow.core.modes import predicting, seeded
from pyroflow.core.rows import take_rows
from pyroflow.estimators.base import MIN_ROWS, fit_method
from pyroflow.estimators.conversion import ConvertsRows
from pyroflow.processes.conditionals import centre
from pyroflow.processes.observations import Observations, check_matching
from pyroflow.processes.posterior import MEDIAN_DRAWS, Posterior
from pyroflow.processes.reference import MAX_REFERENCES
from pyroflow.recipes import autoencoding
from pyroflow.recipes.holdout import split_rows
from pyroflow.tables.schema import Matrix

CHOICES = {
    "likelihood": ("auto", "bernoulli", "normal", "counts", "flow"),
    "prior": ("normal", "flow"),
    "network": ("dense", "conv"),
}
HELD_OUT_ROWS = 500
IMPUTATIONS = 199  # odd, so that the median is one of them


class FPAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DensityMixin, ConvertsRows):
    """An :class:`~pyroflow.FPVAE` whose references are the training rows.

    X is a table, with text, dates and gaps as they come, or images ``(n, [channels,] H, W)``.
    Every method that takes X also takes the rows' ``covariates`` and ``exposure`` if ``fit`` did.

    Args:
        likelihood: ``"auto"`` gives 0/1 columns a Bernoulli, text a categorical, and numbers a
            logistic that respects their bounds, grid and heaps. ``"bernoulli"`` reads
            values from 0 to 1 as probabilities. ``"counts"`` is negative binomial. ``"normal"``
            and ``"flow"`` are for continuous numbers.
        kinds: By column, how to read it where the data leave that open: ``{"zip": "category"}``.
        prior: ``"flow"`` trains a flow as the prior of u.
        network: ``"conv"`` uses convolutions, for images.
        latent_size: The size of u and z together. The default is 3 more than the number of
            columns, and 40 at most.
        max_steps: The most training steps, rounded up to whole epochs. The default is 35 times the
            root of the number of rows (22 for over 100 columns), from 800 to 20,000.
        random_state: Seeds ``fit`` and every method that draws.
        device: Where to train, such as ``"cuda"``. The fitted model is on the CPU.
        verbose: Whether to show a progress bar.

    Attributes:
        schema_: How each column was read.
        program_: The fitted :class:`~pyroflow.FPVAE`, on standardised rows.
        references_: The references' positions in the X of ``fit`` or ``set_reference``.
        history_: The training curves.
    """

    def __init__(
        self,
        likelihood: str = "auto",
        *,
        kinds: Mapping[Any, str] | None = None,
        prior: str = "normal",
        network: str = "dense",
        latent_size: int | None = None,
        max_steps: int | None = None,
        random_state: Any = None,
        device: Any = None,
        verbose: bool = False,
    ) -> None:
        self.likelihood = likelihood
        self.kinds = kinds
        self.prior = prior
        self.network = network
        self.latent_size = latent_size
        self.max_steps = max_steps
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    @fit_method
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
        design, matrix = self._learn(X, covariates, exposure)
        rows = self._converted(matrix, covariates, exposure).rows
        order = torch.randperm(len(rows.x))
        kept, held = split_rows(order, groups, given=X_val is not None)
        kept = kept[torch.randperm(len(kept))]
        if groups is None:  # more would only be lost to training
            kept, held = torch.cat([kept, held[HELD_OUT_ROWS:]]), held[:HELD_OUT_ROWS]
        if len(kept) < 2:
            raise ValueError("groups leaves one row to train on. Pass more groups.")
        held_out = take_rows(rows, held)
        if X_val is not None:
            check_matching((covariates_val, exposure_val), (covariates, exposure), "_val")
            given = self._read_validation(X_val, Matrix(matrix), pooled=bool(self.image_shape_))
            held_out = self._converted(given[:], covariates_val, exposure_val).rows
        held_out = take_rows(held_out, torch.randperm(len(held_out.x))[:HELD_OUT_ROWS])
        if self.likelihood == "bernoulli":
            held_out = held_out._replace(
                x=autoencoding.binarised(held_out.x, torch.rand_like(held_out.x))
            )
        self.program_, self.history_ = autoencoding.train(
            design, take_rows(rows, kept), held_out, self.max_steps, **self._fit_options
        )
        self.seed_ = self._seed()
        self.surprise_units_ = self._usual_surprise(self.program_.conform(*held_out))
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
        order = torch.randperm(len(rows.x), generator=self._generator(self.seed_))
        chosen = order[:MAX_REFERENCES].sort().values
        with self._draft() as draft:
            draft.program_, draft.references_ = copy.deepcopy(self.program_), chosen.numpy()
            draft.program_.set_reference(*take_rows(rows, chosen))
            if len(chosen) >= MIN_ROWS:  # codes now cost more or less; the rows given them do not
                some = draft.program_.conform(*take_rows(rows, order[:HELD_OUT_ROWS]))
                of_codes = draft._usual_surprise(some)[:, 0]
                draft.surprise_units_ = np.column_stack([of_codes, self.surprise_units_[:, 1]])
        return self

    def transform(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> np.ndarray:
        """Each row's code: the means of u and then z."""
        codes = [
            self.program_.codes(part.rows).loc
            for part in self._parts(self._read(X), covariates, exposure)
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
        return self._output(self.codec_.to_matrix(rows, drawn=False), exact=False)

    @torch.no_grad()
    def score_samples(
        self, X: Any, num_samples: int = 200, *, covariates: Any = None, exposure: Any = None
    ) -> np.ndarray:
        """Each row's log density, with its gaps integrated out, by importance sampling.

        It is a little too low on average, and less so with more ``num_samples``.
        """
        check_count("num_samples", num_samples)
        scores = []
        for part in self._parts(self._read(X), covariates, exposure):
            posterior, schema = self._posterior(), self.schemas_["X"]
            schema.report_outside(schema.supported(part.matrix))
            found = posterior.log_prob(*self._observed(part.rows, posterior), count=num_samples)
            scores.append(found.double().numpy() + self.codec_.log_offset(part.matrix))
        return np.concatenate(scores)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        covariates: Any = None,
        exposure: Any = None,
    ) -> float:
        """The mean log density of the rows."""
        scores = self.score_samples(X, covariates=covariates, exposure=exposure)
        return float(np.average(scores, weights=sample_weight))

    @torch.no_grad()
    def novelty(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> np.ndarray:
        """How strange each row is, in standard deviations of the validation rows.

        It is the larger of how far the code is from the references and how badly it explains the
        row. Unlike the density, it is not fooled by rows that are merely simple.
        """
        found = []
        for part in self._parts(
            self._read(X, report=False), covariates, exposure, copies=MEDIAN_DRAWS
        ):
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
            for part in self._parts(self._read(X), covariates, exposure)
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
        check_size("n_samples", n_samples, self.n_features_in_)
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
            matrix = self.codec_.to_matrix(rows, drawn=not smooth)
        return self._output(matrix, exact=not smooth)

    def impute(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> Any:
        """``X`` with each gap filled by its posterior median, or its likeliest category."""
        matrix, filled = self._read(X), []
        for draws in self._completions(matrix, covariates, exposure, IMPUTATIONS, self.seed_):
            filled.append(middle := np.median(draws, 0))
            for place in self.codec_.labelled:
                middle[:, place] = stats.mode(draws[..., place]).mode
        return self._filled(X, np.isnan(matrix[:]), np.concatenate(filled))

    def sample_missing(
        self,
        X: Any,
        n_samples: int = 20,
        random_state: Any = None,
        *,
        covariates: Any = None,
        exposure: Any = None,
    ) -> Any:
        """Copies of ``X`` with gaps drawn from their posterior: one array, or tables."""
        check_size("n_samples", n_samples, math.prod((matrix := self._read(X)).shape))
        parts = self._completions(matrix, covariates, exposure, n_samples, random_state)
        gaps = np.isnan(matrix[:])
        copies = [self._filled(X, gaps, draw) for draw in np.concatenate([*parts], 1)]
        return copies if hasattr(X, "columns") else np.stack(copies)

    def model_inputs(self, X: Any, **side: Any) -> tuple[np.ndarray, Observations]:
        # The values that are scored, and the model's rows.
        matrix, given = self._given(X, **side)
        rows = self.program_.conform(*given)
        return self._binarised(rows).x.numpy() if self.likelihood == "bernoulli" else matrix, rows

    def log_weights(self, rows: Observations, count: int) -> Tensor:
        scored, own = self._observed(rows, posterior := self._posterior())
        return torch.cat([draws.fit - draws.cost for draws in posterior.draws(scored, count, own)])

    @torch.no_grad()
    def _surprise(self, rows: Observations) -> np.ndarray:
        rows, own = self._observed(rows, posterior := self._posterior())
        hidden = rows.x.index_fill(
            1, torch.tensor(self.codec_.unwatched, dtype=torch.long), torch.nan
        )
        return posterior.surprise(rows._replace(x=hidden), own).double().numpy()

    def _usual_surprise(self, rows: Observations) -> np.ndarray:
        """``(2, 2)``: the medians of the two costs, and their robust spreads of a nat or more."""
        usual = self._surprise(rows)
        spread = stats.median_abs_deviation(usual, scale="normal")
        return np.array([np.median(usual, 0), np.maximum(spread, 1.0)])

    def _completions(
        self, matrix: Matrix, covariates: Any, exposure: Any, count: int, random_state: Any
    ) -> Iterator[np.ndarray]:
        posterior = Posterior(self.program_, self._generator(random_state))
        for part in self._parts(matrix, covariates, exposure, copies=count):
            with torch.no_grad():
                rows = posterior.complete(*self._observed(part.rows, posterior), count=count)
            with seeded(posterior.generator):
                drawn = self.codec_.to_matrix(rows, drawn=True)
            yield np.where(np.isnan(part.matrix), drawn, part.matrix)

    def _learn(self, X: Any, covariates: Any, exposure: Any) -> tuple[autoencoding.Design, Any]:
        """Check the settings, set up the conversions, and read ``X``."""
        for name, allowed in CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in allowed:
                raise ValueError(f"{name} is {value!r}. Pass one of {allowed}.")
        if self.latent_size is not None:
            check_count("latent_size", self.latent_size, 2)
        matrix = self._learn_form(X, covariates, exposure)
        shape = self.image_shape_ or matrix.shape[1:]
        if self.network == "conv" and len(shape) not in (2, 3):
            raise ValueError(
                f'X has rows of shape {shape}. For "conv", pass (n, [channels,] H, W).'
            )
        options = self.likelihood, self.network == "conv", self.prior == "flow", self.latent_size
        return autoencoding.Design(self.codec_.layout(), shape, *options), matrix

    def _observed(self, rows: Observations, posterior: Posterior) -> tuple[Observations, Tensor]:
        """The rows as the decoder scores them, and which reference each one is."""
        scored = self._binarised(rows) if self.likelihood == "bernoulli" else rows
        return scored, posterior.prior.own(rows.x)

    def _binarised(self, rows: Observations) -> Observations:
        uniform = torch.rand(rows.x.shape[1], generator=self._generator(self.seed_)).to(rows.x)
        return rows._replace(x=autoencoding.binarised(rows.x, uniform.repeat(len(rows.x), 1)))

    def _posterior(self) -> Posterior:
        """With the same noise each time, so that a row always gets the same answer."""
        return Posterior(self.program_, self._generator(self.seed_))

    def _generator(self, random_state: Any = None) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed(random_state))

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
