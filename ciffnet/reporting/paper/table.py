"""One of a paper's tables, in both of its forms."""

from typing import NamedTuple

import pandas as pd

from ciffnet.reporting.tables import Table


class PaperTable(NamedTuple):
    frame: pd.DataFrame  # for a spreadsheet or a program, with every digit
    printed: list[Table]  # for a page, rounded and in parts that fit its width
