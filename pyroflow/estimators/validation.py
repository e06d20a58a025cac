"""Whether validation rows are in the training rows' units. A ``Pipeline`` may not scale them.

The latest rows of a time series differ from the rest too, so no two-sample test will do. Only what
a trend or a shifted population cannot explain counts against a column.
"""

from collections.abc import Iterator

import numpy as np

from pyroflow.tables.schema import Matrix, Schema

FAR = 2  # ranges of the training values; a trend leaves by the edge, and so starts nearer
NARROW = 10  # times as close together as the training values around them
MIN_TRAINING_VALUES, MIN_VALIDATION_VALUES = 10, 3
MAX_COLUMNS, MAX_ENTRIES = 200, 2**20

REMEDY = (
    'Prepare X_val as X was prepared: in a Pipeline, set transform_input=["X_val"] and '
    "enable metadata routing."
)


def check_units(X: Matrix, X_val: Matrix, schema: Schema | None) -> None:
    """Refuse other units where X is scaled, or in a third of the columns."""
    unlike, alike, judged, unscaled = [], 0, 0, []
    for name, training, validation in _numeric_columns(X, X_val, schema):
        training, validation = (values[np.isfinite(values)] for values in (training, validation))
        if len(training) < MIN_TRAINING_VALUES or len(np.unique(training)) < 3:
            continue  # a flag has no units
        if len(np.unique(validation)) >= MIN_VALIDATION_VALUES:
            judged += 1
            if _is_far(training, validation) or _is_shrunk(training, validation):
                unlike.append(f"{name} from {_span(validation)}, against {_span(training)} in X")
                unscaled += unlike[-1:] if _is_scaled(training) else []
            else:
                alike += _is_alike(training, validation)
    if unscaled or (len(unlike) > alike and 3 * len(unlike) >= judged):
        found = (unscaled or unlike)[0]
        raise ValueError(f"X_val is wholly unlike the training rows: it has {found}. {REMEDY}")


def _is_scaled(training: np.ndarray) -> bool:
    """Whether these are the output of one of scikit-learn's scalers, fitted to just these rows."""
    first, third = np.quantile(training, [0.25, 0.75])
    spreads = training.std(), third - first, np.abs(training).max()
    return bool(np.isclose(spreads, 1, rtol=1e-5).any())


def _is_far(training: np.ndarray, validation: np.ndarray) -> bool:
    """Far outside the training values, or far wider on both sides."""
    low, high = training.min(), training.max()
    values = np.unique(validation)  # or a heap at 0 would hide the rest
    outside = np.maximum(low - values, values - high)
    if np.quantile(outside, 0.25) > FAR * (high - low):
        return True
    first, third = np.quantile(values, [0.25, 0.75])
    return bool(first < low and third > high and third - first > FAR * (high - low))


def _is_shrunk(training: np.ndarray, validation: np.ndarray) -> bool:
    """Shrunk to a speck among scaled values, and not because a series has come to rest there."""
    values = np.unique(validation)
    middle, count = np.median(values), min(len(validation), len(training) // 2)
    around = np.ptp(training[np.argpartition(np.abs(training - middle), count)[:count]])
    outside = np.maximum(training.min() - values, values - training.max())
    levels_off = 0 <= outside.min() <= around  # a trend, just past the edge
    goes_on = np.abs(training[-3:] - middle).max() < around / NARROW
    speck = NARROW * np.ptp(values) < around
    return bool(speck and not (levels_off or goes_on) and _is_scaled(training))


def _is_alike(training: np.ndarray, validation: np.ndarray) -> bool:
    inside = training.min() <= np.median(validation) <= training.max()
    return bool(inside and 1 / 4 < validation.std() / training.std() < 4)


def _span(values: np.ndarray) -> str:
    return f"{values.min():.3g} to {values.max():.3g}"


def _numeric_columns(
    X: Matrix, X_val: Matrix, schema: Schema | None
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each one's name and values in both. Pixels, and the entries of a sparse matrix, are one."""
    if schema is None or hasattr(X.source, "tocsr"):
        yield "values", _entries(X), _entries(X_val)
        return
    for place in range(0, X.shape[1], 1 + X.shape[1] // MAX_COLUMNS):
        if (column := schema.columns[place]).kind == "number":
            yield f"column {column.name!r}", X.column(place), X_val.column(place)


def _entries(X: Matrix) -> np.ndarray:
    """Those that are not 0, of as many rows as it takes."""
    values = X[:: 1 + np.prod(X.shape) // MAX_ENTRIES]
    return values[values != 0]
