"""A spelling with one reading gives the clean numbers, and any other an error that names it."""

import datetime as dt
import decimal
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyroflow.tables.outliers import ordinary_range
from pyroflow.tables.schema import Schema, describe

RNG = np.random.default_rng(0)
PRICES = pd.Series(RNG.lognormal(6, 1.5, 200).round(2) * RNG.choice([-1, 1, 1, 1], 200))
DAYS = pd.Series(pd.Timestamp("2019-06-01") + pd.to_timedelta(RNG.integers(0, 1400, 200), "D"))
TIMES = DAYS + pd.to_timedelta(RNG.integers(0, 1440, 200), "min")
MONTHS = DAYS.dt.to_period("M").dt.to_timestamp()
TOWNS = pd.Series(RNG.choice(["Århus", "New York", "são paulo"], 200))
FLAGS = pd.Series(RNG.random(200) < 0.4)
SWAPPED = str.maketrans(",.", ".,")


def learn(values, kind=None):
    schema, matrix = Schema.infer("X", pd.DataFrame({"it": values}), {"it": kind} if kind else {})
    return schema, matrix.column(0)


def read(schema, values):
    return schema.read(pd.DataFrame({"it": values})).column(0)


def each(form):
    return PRICES.map(form.format if isinstance(form, str) else form)


SPELLINGS = {
    "plain": (PRICES, each("{}")),
    "padded": (PRICES, each(" {:+.2f} ")),
    "scientific": (PRICES, each("{:.9E}")),
    "thousands": (PRICES, each("{:,.2f}")),
    "full width": (PRICES, each("{}").str.translate({c: c + 0xFEE0 for c in range(45, 58)})),
    "decimal comma": (PRICES, each("{:.2f}").str.replace(".", ",")),
    "German": (PRICES, each("{:,.2f} €").str.translate(SWAPPED)),
    "French": (PRICES, each("{:,.2f}").str.translate({44: "\u202f", 46: ",", 45: "\u2212"})),
    "Swiss": (PRICES, each("CHF {:,.2f}").str.replace(",", "'")),
    "dollars": (PRICES, each("${:,.2f}")),
    "accounting": (PRICES, each(lambda v: f"(${-v:,.2f})" if v < 0 else f"${v:,.2f}")),
    "Excel": (PRICES, each(lambda v: f" $({-v:,.2f})" if v < 0 else f" ${v:,.2f} ")),
    "sparse": (PRICES, PRICES.astype("Sparse[float]")),
    "numbers and markers": (PRICES.where(FLAGS), PRICES.astype(object).where(FLAGS, "?")),
    "trailing minus": (PRICES, each(lambda v: f"{abs(v)}{'-' * (v < 0)}")),
    "whole thousands": (PRICES.round(), each("{:,.0f}")),
    "percent": (PRICES, each("{:.2f}%")),
    "decimals": (PRICES, each(lambda v: decimal.Decimal(str(v)))),
    "numbers and text": (PRICES, each(lambda v: v if v < 1000 else f"{v:,}")),
    **{
        f"gaps as {marker!r}": (PRICES.where(FLAGS), each("{}").where(FLAGS, marker))
        for marker in ("", " ", "-", "?", "N/A", "null", "#DIV/0!")
    },
    **{
        form: (DAYS, DAYS.dt.strftime(form))
        for form in (
            *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"),
            *("%m/%d/%y", "%d.%m.%y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%A, %d %B %Y"),
            *("%d%b%y", "%b %d, %y", "%Y年%m月%d日"),
        )
    },
    **{
        form: (TIMES, TIMES.dt.strftime(form))
        for form in ("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%d/%m/%Y %H:%M:%S.%f", "%c")
    },
    "no leading zeros": (DAYS, DAYS.map(lambda day: f"{day.month}/{day.day}/{day.year}")),
    "SAS": (DAYS, DAYS.dt.strftime("%d%b%Y").str.upper()),
    "two forms": (DAYS, DAYS.dt.strftime("%d/%m/%Y").where(FLAGS, DAYS.astype(str))),
    "dates with markers": (DAYS.where(FLAGS), DAYS.astype(str).where(FLAGS, "n/a")),
    "date objects": (DAYS, DAYS.dt.date),
    "periods": (DAYS, DAYS.dt.to_period("D")),
    "seconds": (TIMES, TIMES.dt.as_unit("s")),
    "UTC": (TIMES, TIMES.dt.tz_localize("UTC")),
    "Arrow times": (TIMES, TIMES.astype("timestamp[us][pyarrow]")),
    "Arrow dates": (DAYS, DAYS.astype("date32[pyarrow]")),
    "NumPy objects": (TIMES, pd.Series([*TIMES.to_numpy()], dtype=object)),
    "months": (MONTHS, MONTHS.dt.strftime("%b %Y")),
    "numbered months": (MONTHS, MONTHS.dt.strftime("%m/%Y")),
    "afternoons": (TIMES - DAYS, TIMES.dt.strftime("%I:%M %p")),
    "clock times": (TIMES - DAYS, TIMES.dt.strftime("%H:%M")),
    "time objects": (TIMES - DAYS, TIMES.dt.time),
    "capitals": (TOWNS, TOWNS.str.upper()),
    "spaces": (TOWNS, TOWNS.where(FLAGS, " " + TOWNS.str.replace(" ", "\xa0") + " ")),
    "accents": (TOWNS, TOWNS.where(FLAGS, TOWNS.map(lambda t: unicodedata.normalize("NFD", t)))),
    "categorical": (TOWNS, TOWNS.astype("category")),
    "blanks": (TOWNS.where(FLAGS), TOWNS.where(FLAGS, "")),
    **{
        yes: (FLAGS, FLAGS.map({True: yes, False: no}))
        for yes, no in (("yes", "no"), ("TRUE", "FALSE"), ("Y", "N"), ("1", "0"))
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_reads_as_the_clean_column_whichever_was_learned(name):
    clean, typed = SPELLINGS[name]
    (of_clean, expected), (of_typed, found) = learn(clean), learn(typed)
    assert of_typed.columns[0].kind == of_clean.columns[0].kind
    for values in found, read(of_clean, typed), read(of_typed, clean):
        np.testing.assert_allclose(values, expected, 1e-9)
    for row in range(12):  # what a whole column settled holds for one row
        np.testing.assert_allclose(read(of_typed, typed[row : row + 1]), expected[row], 1e-9)


@pytest.mark.parametrize("name", SPELLINGS)
def test_writing_gives_the_columns_own_type_and_reads_back(name):
    schema, values = learn(typed := SPELLINGS[name][1])
    written = schema.write(values[:, None])["it"]
    assert written.dtype == typed.dtype
    np.testing.assert_allclose(read(schema, written), values, 1e-9)


@pytest.mark.parametrize(
    "name",
    ["thousands", "German", "percent", "yes", "%d.%m.%y", "%B %d, %Y", "months", "clock times"],
)
def test_text_is_written_as_it_was_spelled(name):
    schema, values = learn(typed := SPELLINGS[name][1])
    written = schema.write(values[:, None])["it"]
    assert written.tolist() == typed.tolist()


def test_the_values_are_the_ones_meant():
    assert learn(["1,234.5", "(2)", "1,00,000", "7e2"])[1].tolist() == [1234.5, -2, 1e5, 700]
    assert learn(["13/01/1970", "02/01/1970"])[1].tolist() == [12 * 86_400, 86_400]
    assert learn(["1/1/1970 12:30 AM", "1/1/1970 1:00 pm"] * 2 + ["1/13/1970"])[1][:2].tolist() == [
        1800,
        46_800,
    ]
    assert learn(["12 kg", "1.5kg"])[1].tolist() == [12, 1.5]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "${}", "{} €", "{}%"]),
)
def test_any_amounts_with_two_decimals_are_read_exactly(cents, marks, template):
    amounts, spelling = np.array(cents) / 100, str.maketrans(",.", marks)
    texts = [template.format(f"{amount:,.2f}".translate(spelling)) for amount in amounts]
    assert learn(texts)[1].tolist() == amounts.tolist()


MANY = [str(value) for value in range(20, 60)]


@pytest.mark.parametrize(
    ("values", "words", "kind", "first"),
    [
        (["03/04/1970", "01/01/1970"], "'03/04/1970'.*day or the month", "%d/%m/%Y", 92 * 86_400),
        (["1,234", "56,789"], "'1,234'.*decimals or thousands", "decimal comma", 1.234),
        (["1.234 €", "2.345 €"], "'1.234 €'.*decimals or thousands", "decimal point", 1.234),
        (["01/25/45", "01/26/71"], "century", "%m/%d/%y", 27_418 * 86_400),
        (["21-03-04", "21-05-17", "22-11-30"], "year or the day", "%y-%m-%d", 18_690 * 86_400),
        ([*MANY, "about 200"] * 3, "'about 200', which is not one", "category", 0),
        (["$5", "€6", "$7"] * 3, "'€6'.*another unit", "category", 0),
        (["500", "56.333", "84.987"], "'56.333'.*decimals or thousands", "decimal comma", 500),
        ([*TIMES.dt.strftime("%F %T EST")], "EST', which is not one", None, None),
        (["1.5", "2.25", "3,5"], "'3,5'.*another decimal mark", None, None),
        (["13/01/2020", "14/01/2020", "01/15/2020"], "'01/15/2020'.*another order", None, None),
        ([*DAYS.astype(str), "2021-02-30"], "'2021-02-30', which is not one", None, None),
        (["12%", "40%", "0.3"], "percentage or a share", None, None),
    ],
)
def test_two_readings_or_none_are_refused_with_a_remedy_that_works(values, words, kind, first):
    with pytest.raises(ValueError, match=f"Column 'it' of X .*holds .*{words}") as refusal:
        learn(values)
    if kind is not None:
        assert f"""kinds={{'it': "{kind}"}}""" in str(refusal.value)
        assert learn(values, kind)[1][0] == first


@pytest.mark.parametrize(
    ("training", "value"),
    [
        (PRICES, "about 200"),
        (PRICES, "1,234"),
        (PRICES, "12 kg"),
        (PRICES, "yes"),
        (PRICES, pd.Timestamp("2020")),
        (each("${}"), "€5"),
        (DAYS, "03/04/2021"),
        (DAYS, "May"),
        (DAYS, "10:30"),
        (DAYS, 44259),
        (FLAGS, "maybe"),
        (np.linspace(1000, 90_000), "12.500"),
        (["2.871", "1.234.567"], 1.2),
        (np.linspace(0.5, 3), "15%"),
        (pd.date_range("1920", "2000", freq="YS"), "01/20/35"),
        (["mM", "MM"] * 5, "Mm"),
        (np.linspace(0, 1, 9), "0.5%"),
    ],
)
def test_a_later_value_is_never_taken_for_a_gap_or_guessed_at(training, value):
    with pytest.raises(ValueError, match=r"Column 'it' of X .*holds"):
        read(learn(training)[0], [value])


def test_one_stray_date_does_not_turn_the_others_round():
    with pytest.raises(ValueError, match=r"'04/25/2021', .* another order than the training"):
        read(learn(DAYS.dt.strftime("%d/%m/%Y"))[0], ["03/04/2021", "04/25/2021"])


def test_a_percentage_is_read_in_the_training_rows_unit():
    shares, points = np.linspace(0, 1, 21), np.linspace(0, 100, 21)
    texts = [f"{value:g}%" for value in points]
    for training, later, expected in (
        (shares, texts, shares),
        (points, texts, points),
        (texts, points, points),
    ):
        np.testing.assert_allclose(read(learn(training)[0], later), expected)


def test_only_spellings_that_training_does_not_tell_apart_are_folded():
    schema, values = learn(["mM", "mM", "mM", "MM", "MM", "NA", "none"])
    assert values.tolist() == [0, 0, 0, 1, 1, 2, 3]
    assert read(schema, ["MM ", "na", "\uff2e\uff21", "other"]).tolist() == [1, 2, 2, 4]


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("it", ["01234", "56789", "99999"]),
        ("it", ["90210", "10001", "60614"]),
        ("postcode", ["3000", "8001", "1010"]),
        ("it", ["1", "2", "3+"]),
        ("it", ["10-19", "20-29", "30-39"]),
        ("it", ["yes", "no", "unknown"]),
        ("it", ["Marketing 2021", "Marketing 2022", "May 2020 campaign"]),
        ("it", ["10.10.12.34", "10.11.12.35", "10.12.20.1"]),
        ("it", ["called on 3/4/2021", "called on 5/4/2021", "met on 3/4/2021"]),
        ("it", ["2005-06", "2006-07", "2011-12"]),
        ("it", ["N", "T", "N"]),
    ],
)
def test_codes_stay_codes(name, labels):
    schema, matrix = Schema.infer("X", table := pd.DataFrame({name: labels * 4}), {})
    assert schema.columns[0].kind == "category"
    assert schema.write(matrix[:]).equals(table)


def test_codes_that_lost_their_zeros_are_known():
    schema, values = learn(["01234", "56789"] * 4)
    assert read(schema, [1234.0, 56789, np.nan])[:2].tolist() == values[:2].tolist()


@pytest.mark.parametrize(
    "dates",
    [
        np.array(["0800-12-25", "1500-01-02", "9000-06-07"], "M8[s]"),
        np.datetime64("2020-01-01", "ns") + np.array([0, 1, 7], "m8[ns]"),
        pd.date_range("2021-03-20", periods=20, tz="Europe/Paris"),
        pd.date_range("2021-10-31", periods=6, freq="h", tz="Europe/Paris"),
        pd.date_range("2021", periods=14, freq="ME"),
        pd.period_range("2021", periods=5, freq="Q"),
        [dt.date(1200, 1, 5), dt.date(2020, 5, 5)],
    ],
    ids=["far", "nanoseconds", "days", "change of clocks", "months", "quarters", "objects"],
)
def test_dates_of_any_range_resolution_and_zone_keep_their_order_and_come_back(dates):
    schema, values = learn(dates)
    assert (np.diff(values) > 0).all()
    pd.testing.assert_series_equal(schema.write(values[:, None])["it"], pd.Series(dates, name="it"))


def test_a_moment_is_the_same_in_any_zone_and_a_date_with_none_is_in_the_training_rows():
    tokyo = TIMES.dt.tz_localize("Asia/Tokyo")
    paris = tokyo.dt.tz_convert("Europe/Paris")
    for schema, values in learn(tokyo), learn(tokyo.astype(str)), learn(tokyo.astype(object)):
        for same in paris, paris.astype(str), TIMES.dt.strftime("%F %T GMT+9"), TIMES:
            assert read(schema, same).tolist() == values.tolist()
        assert read(schema, schema.write(values[:, None])["it"]).tolist() == values.tolist()


@pytest.mark.parametrize(
    ("training", "holed", "value", "expected"),
    [
        (PRICES, [3.5, "?"], 7.25, 7.25),
        (each("${:,.2f}"), ["1700", ""], 2000, "2000"),
        (DAYS.astype(str), ["2021-03-01", None], 18_700 * 86_400, "2021-03-14"),
        (DAYS, ["13/01/2021", "-"], 18_700 * 86_400, "14/03/2021"),
        (DAYS.dt.strftime("%d/%m/%Y"), ["01/04/2021", None], 18_700 * 86_400, "14/03/2021"),
        (np.linspace(0.05, 0.3), ["12.5%", None], 0.2, "20.0%"),
        ([f"{k}%" for k in range(5, 30)], [0.125, None], 20, 0.2),
        (each(decimal.Decimal), [decimal.Decimal("1.5"), None], 2.25, decimal.Decimal("2.25")),
    ],
)
def test_a_gap_is_filled_in_the_form_and_units_of_its_column(training, holed, value, expected):
    schema, table = learn(training)[0], pd.DataFrame({"it": holed}, dtype=object)
    gaps = np.isnan(matrix := schema.read(table)[:])
    assert schema.fill(table, gaps, np.where(gaps, value, matrix)).it.tolist() == [
        holed[0],
        expected,
    ]


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_a_column_of_nulls_takes_the_training_rows_type(library):
    filled = learn(PRICES)[0].fill(library({"it": [None]}), np.ones((1, 1), bool), np.ones((1, 1)))
    assert pl.DataFrame(filled)["it"].to_list() == [1.0]


def test_amounts_under_a_name_that_only_mentions_a_code_stay_numbers():
    table = pd.DataFrame({"lines_of_code": ["7", "120"], "phone_calls": ["3", "4"]})
    assert Schema.infer("X", table, {})[1][:].tolist() == [[7, 3], [120, 4]]


def test_local_midnights_are_a_day_apart_and_months_are_written_whole():
    assert {*np.diff(learn(pd.date_range("2021-03-20", periods=20, tz="Europe/Paris"))[1])} == {
        86_400
    }
    schema, values = learn(pd.date_range("2021", periods=14, freq="MS"))
    assert schema.write(values[:, None] + 5 * 86_400)["it"].dt.is_month_start.all()


def test_values_are_written_within_the_types_range():
    for dtype, low, high in ("uint8", 0, 255), ("Int16", -(2**15), 2**15 - 1):
        written = learn(pd.array([1, 2, 2], dtype))[0].write(np.array([[-1e9], [1e30]]))["it"]
        assert (written.dtype, *written) == (dtype, low, high)


def test_only_identifiers_are_ignored_and_they_are_named():
    numbers = RNG.permutation(30)
    table = pd.DataFrame(
        {
            "user_id": numbers,
            "name": [f"n{k}" for k in numbers],
            "year": 1990 + numbers,
            "paid": numbers,
        }
    )
    with pytest.warns(UserWarning, match=r"\['user_id', 'name'\] of X are ignored"):
        schema, matrix = Schema.infer("X", table, {})
    assert describe(schema).ignored.tolist() == ["identifier", "identifier", "", ""]
    np.testing.assert_array_equal(schema.read(table[["paid", "year"]])[:], matrix[:])
    told = Schema.infer("X", table, {"user_id": "number", "name": "ignore"})[0]
    assert describe(told).kind.tolist() == ["number", "ignore", "number", "number"]


def test_a_batch_of_unseen_categories_is_reported():
    schema = learn(TOWNS)[0]
    read(schema, [*TOWNS[:20], *["Bern"] * 20])
    with pytest.warns(UserWarning, match="'it' of X .* in 20 of 20 rows, such as 'Bern'"):
        read(schema, ["Bern"] * 20)


def test_names_may_differ_in_case_and_spaces():
    schema, values = learn(PRICES)
    assert schema.read(pd.DataFrame({"other": 0, " IT": PRICES})).column(0).tolist() == [*values]


@pytest.mark.parametrize("library", [lambda table: table, pl.DataFrame.to_arrow])
def test_polars_and_arrow_are_read_as_pandas_is_and_written_in_their_own_types(library):
    table = pd.DataFrame(
        {
            "price": PRICES.where(FLAGS),
            "count": pd.array(np.arange(200) % 7, "Int16"),
            "town": TOWNS.where(FLAGS),
            "kind": TOWNS.astype("category"),
            "flag": FLAGS.astype("boolean").where(PRICES > 0),
            "day": DAYS,
            "time": TIMES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
            "wait": TIMES - DAYS,
        }
    )
    table.loc[0, "count"] = None
    other = library(pl.from_pandas(table).with_columns(pl.col("day").cast(pl.Date)))
    schema, matrix = Schema.infer("X", other, {})
    np.testing.assert_array_equal(matrix[:], Schema.infer("X", table, {})[1][:])
    written = schema.write(matrix[:])
    assert type(written) is type(other)
    assert pl.DataFrame(written).equals(pl.DataFrame(other))
    assert pl.DataFrame(written).schema == pl.DataFrame(other).schema
    gaps = np.isnan(matrix[:])
    filled = schema.fill(other, gaps, np.nan_to_num(matrix[:]))
    assert filled.schema == other.schema
    np.testing.assert_array_equal(schema.read(filled)[:], np.nan_to_num(matrix[:]))
    assert isinstance(filled, pl.DataFrame | pa.Table)


def test_only_a_few_values_past_a_wide_gap_are_remote():
    rng = np.random.default_rng(0)
    rare = rng.random((500, 40)) < 0.1
    ordinary = rng.standard_cauchy(rare.shape), rng.lognormal(0, 5, rare.shape), 1e9 * rare
    for rows in *ordinary, np.where(rare, 1, 1e-9) * rng.normal(size=rare.shape):
        assert np.isinf(ordinary_range(rows)).all()
    rows = np.where(rare, rng.choice([-1e30, 9.97e36], rare.shape), rng.normal(size=rare.shape))
    low, high = ordinary_range(rows)
    assert (((rows < low) | (rows > high)) == rare).all()
