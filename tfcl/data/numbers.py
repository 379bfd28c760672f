"""Numbers as people write them: with separators, a currency, a percent sign or a unit."""

import dataclasses
from typing import Literal

import numpy as np
import pandas as pd

type DecimalMark = Literal[".", ","]
# What a file shows. "unclear" is a file of a kind in which 1.250 may well be 1250.
type DecimalEvidence = DecimalMark | Literal["both", "unclear"] | None

_CURRENCY = r"[$€£¥₹₩₽₺฿]|[a-z]{1,2}\$|[a-z]{3} |kr\.? ?|rs\.? ?"
_NUMBER = (
    rf"^(?P<open>\(|[-+−])? ?(?P<prefix>{_CURRENCY})? ?(?P<sign>[-+−])?"
    r"(?P<digits>\d+(?:[.,'’ ]\d+)*\.?|[.,]\d+)(?P<exponent>e[-+]?\d+)?"
    r" ?(?P<suffix>[%‰$€£¥₹₩₽₺฿]|[°µ]?[a-zł/²³]{1,7}\.?|°)?(?P<close>[-)])?$"
)
_WRITTEN_WITH = {
    mark: rf"(?:\d{{1,3}}(?:[{group}'’ ]\d{{2,3}})*[{group}'’ ]\d{{3}}|\d*)(?:[{mark}]\d*)?"
    for mark, group in (".,", ",.")
}
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}


@dataclasses.dataclass(frozen=True)
class WrittenNumbers:
    """The distinct lowercase texts of one column, split into their parts.

    Attributes:
        parts: A row per text, whose `digits` are missing if it is not a number.
    """

    texts: pd.Series
    parts: pd.DataFrame

    @classmethod
    def from_texts(cls, texts: list[str]) -> WrittenNumbers:
        series = pd.Series(texts, dtype="str")
        parts = series.str.replace(r"[\u00a0\u202f\u2009]", " ", regex=True).str.extract(_NUMBER)
        digits = parts["digits"]
        is_valid = digits.str.fullmatch(_WRITTEN_WITH["."]) | digits.str.fullmatch(
            _WRITTEN_WITH[","]
        )
        parts["digits"] = digits.where(
            is_valid & ((parts["open"] == "(") == (parts["close"] == ")"))
        )
        parts["unit"] = (parts["prefix"].fillna("") + parts["suffix"].fillna("")).str.strip()
        return cls(series, parts)

    def find_numbers(self) -> np.ndarray:
        """Returns [texts]: whether one is a boolean, or a number with no unit or the common one."""
        units = self.parts["unit"]
        is_number = self.parts["digits"].notna()
        common_unit = self.get_unit()
        is_common = units.isin(["", common_unit, common_unit + "s"])
        return ((is_number & is_common) | self.texts.isin(_TRUTH_VALUES)).to_numpy()

    def get_unit(self) -> str:
        """Returns the currency or unit that most of the numbers have, or an empty string."""
        units = self.parts["unit"][self.parts["digits"].notna()].str.removesuffix("s")
        return str(units.mode()[0]) if len(units) else ""

    def find_decimal_marks(self) -> set[DecimalMark]:
        """Returns the decimal marks with which all the numbers can be read."""
        digits = self.parts["digits"].dropna()
        # A group of thousands never follows a lone 0.
        has_zero = {",": digits.str.match(r"0\.").any(), ".": digits.str.match("0,").any()}
        marks: tuple[DecimalMark, ...] = (".", ",")
        return {
            m for m in marks if digits.str.fullmatch(_WRITTEN_WITH[m]).all() and not has_zero[m]
        }

    def parse(self, decimal_mark: DecimalMark) -> np.ndarray:
        """Returns [texts], with NaN for those that are not numbers with this mark."""
        parts = self.parts
        digits = parts["digits"]
        digits = digits.where(
            digits.str.fullmatch(_WRITTEN_WITH[decimal_mark]) & self.find_numbers()
        )
        digits = digits.str.replace(rf"[^\d{decimal_mark}]", "", regex=True).str.replace(",", ".")
        values = (digits + parts["exponent"].fillna("")).astype(float)
        is_negative = parts[["open", "sign", "close"]].isin(["(", "-", "−"]).any(axis=1)
        values = values.where(~is_negative, -values)
        return values.fillna(self.texts.map(_TRUTH_VALUES).astype(float)).to_numpy(float)
