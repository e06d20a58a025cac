"""A table's columns as training showed them: the one way from users' data to numbers, and back."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from pyroflow.core.rows import blocks
from pyroflow.nn.support import Support
from pyroflow.tables import frames, supports, writing
from pyroflow.tables.columns import Column
from pyroflow.tables.kinds import KINDS, infer_column
from pyroflow.tables.text import Unreadable, fold

BLOCK_ENTRIES = 2**20
MIN_BATCH, NEARLY_ALL = 5, 0.9  # of rows with unseen categories, for a warning


class Matrix:
    """A table as read. It stays in its own memory, and the rows that are taken become float64.

    Args:
        source: An array, a CSR matrix, or a list of columns.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.shape = (len(source[0]), len(source)) if isinstance(source, list) else source.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(self.source, list):
            return np.stack([column[rows] for column in self.source], 1, dtype=np.float64)
        part = self.source[rows]
        return np.array(part.toarray() if sparse.issparse(part) else part, np.float64, order="C")

    def column(self, place: int) -> np.ndarray:
        if isinstance(self.source, list):
            return self.source[place].astype(np.float64)
        return Matrix(self.source[:, [place]])[:].ravel()

    def corner(self, rows: slice, columns: int) -> np.ndarray:
        """Those rows of the first so many columns."""
        if isinstance(self.source, list):
            return Matrix(self.source[:columns])[rows]
        return np.vstack([*Matrix(self.source[rows][:, :columns]).blocks()])

    def blocks(self) -> Iterator[np.ndarray]:
        return (self[part] for part in blocks(len(self), 1 + BLOCK_ENTRIES // self.shape[1]))


class Schema(NamedTuple):
    """The columns of ``role``, which is an argument such as ``"X"``, and the library it came in."""

    role: str
    columns: list[Column]
    library: str = "numpy"

    @classmethod
    def infer(cls, role: str, table: Any, kinds: Mapping[Any, str]) -> tuple["Schema", Matrix]:
        """The schema of a table of any library, or of a 2-D array; and the table as read."""
        library, table = frames.library_of(table), frames.as_pandas(table)
        if _has_only_numbers(table) and library == "numpy" and not kinds:
            columns = [Column(place, dtype=table.dtype) for place in range(table.shape[1])]
        else:
            columns = []
            for name, column in frames.as_frame(table).items():
                with _naming(role, name, in_fit=True):
                    columns.append(infer_column(name, column, kinds.get(name)))
        schema = cls(role, columns, library)
        matrix = schema._read(table, in_fit=True)
        schema = schema._surveyed(matrix)
        if ignored := [c.name for c in schema.columns if c.why_ignored == "identifier"]:
            warnings.warn(
                f"Columns {ignored} of {role} are ignored as identifiers: hardly any value comes "
                f'twice. Drop them, or give their kind, as in kinds={{{ignored[0]!r}: "ignore"}}.',
                stacklevel=2,
            )
        return schema, matrix

    @property
    def names(self) -> list[Any]:
        return [column.name for column in self.columns]

    @property
    def has_names(self) -> bool:
        return self.library != "numpy"

    def read(self, table: Any, report: bool = True) -> Matrix:
        """Columns go by name if both sides have names, and otherwise by position.

        With ``report``, it warns of a column whose categories are nearly all unseen.
        """
        matrix = self._read(table := frames.as_pandas(table), in_fit=False)
        for place, column in enumerate(self.columns if report and len(matrix) >= MIN_BATCH else ()):
            if column.kind == "category" and column.spelling.unseen_rate < 0.2:
                self._check_seen(column, matrix.source[place], table)
        return matrix

    def write(self, matrix: np.ndarray, exact: bool = True) -> Any:
        """The inverse of :meth:`read`. Unless ``exact``, integers and booleans become floats."""
        if not self.has_names and all(
            c.kind == "number" and c.holds != "string" for c in self.columns
        ):
            return matrix
        pairs = enumerate(zip(self.columns, matrix.T, strict=True))
        table = pd.DataFrame(
            {place: writing.write(column, values, exact) for place, (column, values) in pairs}
        )
        if not self.has_names:
            return table.to_numpy()
        return frames.in_library(table.set_axis(self.names, axis=1), self.library)

    def fill(self, table: Any, gaps: np.ndarray, matrix: np.ndarray) -> Any:
        """A copy of ``table`` with the entries of ``matrix`` in its ``gaps``."""
        library, frame = frames.library_of(table), frames.as_pandas(table)
        if library == "numpy":
            dense = frame.toarray() if sparse.issparse(frame) else frame
            return np.where(gaps, np.asarray(self._replace(library=library).write(matrix)), dense)
        frame, changed = frame.copy(), []
        for place, at in enumerate(self._places(frame)):
            if self.columns[place].kind != "ignore" and gaps[:, place].any():
                own = frame.iloc[:, at]
                frame.isetitem(
                    at, writing.fill(self.columns[place], own, gaps[:, place], matrix[:, place])
                )
                changed.append(at)
        return frame if library == "pandas" else frames.with_columns(table, frame.iloc[:, changed])

    def with_supports(self, found: Mapping[Any, Support]) -> "Schema":
        """With a support for the columns at these positions."""
        pairs = enumerate(self.columns)
        return self._replace(columns=[c._replace(support=found.get(at)) for at, c in pairs])

    @property
    def support(self) -> Support:
        """That of the columns which have one."""
        return Support.stack([c.support for c in self.columns if c.support is not None])

    def supported(self, matrix: np.ndarray) -> torch.Tensor:
        """The columns that have a support."""
        return torch.from_numpy(matrix[:, [c.support is not None for c in self.columns]])

    def report_outside(self, values: torch.Tensor) -> None:
        """Warn of :meth:`supported` values that the model rules out."""
        if (outside := self.support.is_outside(values)).any():
            row, place = outside.nonzero()[0].tolist()
            column = [c for c in self.columns if c.support is not None][place]
            warnings.warn(
                f"Column {column.name!r} of {self.role} holds {values[row, place]:g}, but the "
                f"training rows were {supports.describe(column.support)}. {outside.any(1).sum()} "
                'rows have such values. If they can occur, fit the column as "real".',
                stacklevel=3,
            )

    def _read(self, table: Any, in_fit: bool) -> Matrix:
        places = self._places(table)
        are_plain = all(c.kind == "number" and not c.spelling.after for c in self.columns)
        if are_plain and not isinstance(table, pd.DataFrame) and _has_only_numbers(table):
            values = table.data if sparse.issparse(table) else table
            if values.dtype.kind != "f" or not np.isinf(values).any():
                return Matrix(table)
        frame = frames.as_frame(table)
        if are_plain and len(places) > 100 and {*frame.dtypes} == {np.dtype(float)}:
            return self._read(frame.to_numpy()[:, places], in_fit)
        given, found = [column for _, column in frame.items()], []
        for column, place in zip(self.columns, places, strict=True):
            with _naming(self.role, column.name, in_fit):
                found.append(values := column.read(given[place]))
            if np.isinf(values).any():
                raise ValueError(
                    f"Column {column.name!r} of {self.role} holds infinity. Replace it, by NaN if "
                    "it is unknown."
                )
        return Matrix(found)

    def _places(self, table: Any) -> list[int]:
        """Each column's position in ``table``. One that is never read need not be there."""
        if not (self.has_names and isinstance(table, pd.DataFrame)):
            if table.shape[1] != len(self.columns):
                raise ValueError(f"{self.role} has {table.shape[1]} columns. Pass {self.names}.")
            return list(range(len(self.columns)))
        check_names(self.role, table)
        places = {name: place for place, name in enumerate(table.columns)}
        if absent := [c for c in self.columns if c.name not in places]:
            names = {*self.names}
            others = [(fold(str(name)), at) for name, at in places.items() if name not in names]
            for column in absent:
                alike = [at for name, at in others if name == fold(str(column.name))]
                if len(alike) == 1 or column.kind == "ignore":
                    places[column.name] = alike[0] if alike else 0
            if missing := [c.name for c in absent if c.name not in places]:
                raise ValueError(
                    f"{self.role} lacks the columns {missing}. Pass all that it was fitted on."
                )
        return [places[column.name] for column in self.columns]

    def _surveyed(self, matrix: Matrix) -> "Schema":
        """With each column's gaps and range."""
        gaps = np.zeros(len(self.columns), int)
        low, high, least = np.full((3, len(gaps)), np.nan)
        for block in matrix.blocks():
            gaps += np.isnan(block).sum(0)
            low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
            least = np.fmin(least, np.fmin.reduce(np.abs(block, out=block)))
        columns = []
        for column, *found in zip(
            self.columns, *(p.tolist() for p in (gaps, low, high, least)), strict=True
        ):
            if column.kind != "ignore":
                column = column._replace(gaps=found[0], low=found[1], high=found[2])
            if column.gaps == len(matrix):
                column = column._replace(kind="ignore", why_ignored="empty")
            if column.kind == "number":
                sizes = found[3], max(-column.low, column.high)
                column = column._replace(spelling=column.spelling._replace(sizes=sizes))
            columns.append(column)
        return self._replace(columns=columns)

    def _check_seen(self, column: Column, positions: np.ndarray, table: Any) -> None:
        unseen = positions == len(column.spelling.labels)
        if unseen.sum() >= max(MIN_BATCH, NEARLY_ALL * (~np.isnan(positions)).sum()):
            place = self._places(table)[self.names.index(column.name)]
            example = frames.as_frame(table).iloc[unseen.argmax(), place]
            warnings.warn(
                f"Column {column.name!r} of {self.role} has categories that training never showed "
                f"in {unseen.sum()} of {len(unseen)} rows, such as "
                f"{example!r}. If they are other names for "
                f"{column.spelling.labels[:3]} and the rest, map them to those.",
                stacklevel=3,
            )


def describe(*schemas: Schema) -> pd.DataFrame:
    """An estimator's ``schema_``."""
    pairs = [(schema.role, column) for schema in schemas for column in schema.columns]
    rows = [
        {
            "role": role,
            "kind": c.kind,
            "read_as": c.spelling.example if c.kind == "category" or _is_spelled(c) else "",
            "gaps": c.gaps,
            "support": "" if c.support is None else supports.describe(c.support),
            "ignored": c.why_ignored or "constant" * (role != "y" and _is_constant(c)),
        }
        for role, c in pairs
    ]
    names = [column.name for _, column in pairs]
    return pd.DataFrame(rows, pd.Index(names, dtype=object, tupleize_cols=False, name="column"))


def check_names(role: str, table: pd.DataFrame) -> None:
    if table.columns.has_duplicates:
        repeated = list(table.columns[table.columns.duplicated()].unique())
        raise ValueError(
            f"{role} has several columns named {repeated}. Give each a name of its own."
        )


def check_kinds(kinds: Any) -> Mapping[Any, str]:
    if kinds is None:
        return {}
    if not isinstance(kinds, Mapping):
        raise TypeError(f'kinds is {kinds!r}. Pass a dict, such as {{"zip": "category"}}.')
    for name, kind in kinds.items():
        if not isinstance(kind, str) or (kind not in KINDS and "%" not in kind):
            raise ValueError(
                f"kinds has {kind!r} for {name!r}. Pass one of {KINDS}, or a date "
                'format such as "%d/%m/%Y".'
            )
    return kinds


@contextmanager
def _naming(role: str, name: Any, in_fit: bool) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        kinds = [kind for kind in error.kinds if role != "y" or kind not in ("category", "ignore")]
        options = " or ".join(f'kinds={{{name!r}: "{kind}"}}' for kind in kinds)
        choice = f"; or pass {options}" if in_fit and options else ""
        raise ValueError(f"Column {name!r} of {role} {error}{choice}.") from None


def _has_only_numbers(table: Any) -> bool:
    return not isinstance(table, pd.DataFrame) and table.dtype.kind in "biuf"


def _is_constant(column: Column) -> bool:
    """One gap is too few to learn from, and a column with a support is modelled, not used."""
    return column.low == column.high and column.gaps < 2 and column.support is None


def _is_spelled(column: Column) -> bool:
    return column.holds == "string" and column.kind != "ignore"
