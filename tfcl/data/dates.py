"""Dates and times in a table's cells."""

import warnings

import numpy as np
import pandas as pd

# A year with its month and day in either order, then optionally a time.
DATE_PATTERN = (
    r"(?i)(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)"
    r"|\d\d?[- ][a-z]{3,9}\.?[- ]\d{4}|[a-z]{3,9}\.? \d\d?, \d{4})"
    r"([ t,]+\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)? ?(z|utc|[-+]\d\d:?\d\d)?)?"
)
_NUMERIC_DAY_AND_MONTH = r"^(\d\d?)([-/.])(\d\d?)[-/.]"


def infer_day_first(texts: pd.Series) -> bool | None:
    """Returns whether dates such as 03/04/2024 start with the day, or None if none shows it."""
    parts = texts.str.extract(_NUMERIC_DAY_AND_MONTH).dropna()
    if parts.empty:
        return None
    if (parts[0].astype(int) > 12).any() or (parts[1] == ".").all():
        return True
    return False if (parts[2].astype(int) > 12).any() else None


def parse_dates(texts: pd.Series, is_day_first: bool) -> np.ndarray:
    """Returns the seconds since 1970 of each text, or NaN. A time without a zone counts as UTC."""
    texts = texts.where(texts.str.fullmatch(DATE_PATTERN)).str.upper()
    order = r"\4-\3-\1" if is_day_first else r"\4-\1-\3"
    texts = texts.str.replace(_NUMERIC_DAY_AND_MONTH + r"(\d{4})", order, regex=True)
    dates = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    seconds = convert_to_seconds(dates).copy()
    if (is_other := dates.isna() & texts.notna()).any():  # This parser is far slower.
        with warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(
                texts[is_other], format="mixed", dayfirst=is_day_first, utc=True, errors="coerce"
            )
        seconds[is_other] = convert_to_seconds(dates)
    return seconds


def convert_to_seconds(dates: pd.Series) -> np.ndarray:
    """Converts a column of a datetime type to seconds since 1970, with NaN for missing values."""
    elapsed = pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC", unit="s").as_unit("s")
    return elapsed.dt.total_seconds().to_numpy(float, na_value=np.nan)
