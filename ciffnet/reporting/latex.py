"""Writes tables as LaTeX that needs no package, with users' text escaped."""

import unicodedata
from collections.abc import Sequence

from ciffnet.reporting.tables import Table

_ROWS_ON_A_PAGE = 40
# After \begin{document}, LaTeX makes \documentclass the same as \@notprerr.
_OPENING = r"""% Use this file with \input, or compile it by itself.
\expandafter\ifx\csname @notprerr\endcsname\documentclass
  \def\endofciffnettables{}
\else
  \documentclass[a4paper]{article}
  \setlength{\textwidth}{180mm}\setlength{\oddsidemargin}{-10mm}
  \setlength{\textheight}{240mm}\setlength{\topmargin}{-15mm}
  \def\endofciffnettables{\end{document}}
  \begin{document}
\fi
"""
_CLOSING = "\\endofciffnettables\n"
_COMMANDS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "−": "$-$",
    "μ": r"$\mu$",
}
# pdfLaTeX's default font has these, and these accents on any Latin letter.
_IN_THE_FONT = "ßæøœłÆØŒŁı°±×µ²³–—‘’“”"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_LAST_LATIN_LETTER = "ž"


def escape(cell: object) -> str:
    """Turn a cell into LaTeX in which no character acts as a command."""
    plain = " ".join(unicodedata.normalize("NFC", str(cell)).split())
    return "".join(map(_character, plain)).replace("--", "-{}-").replace("--", "-{}-")


def _character(character: str) -> str:
    if character in _COMMANDS:
        return _COMMANDS[character]
    code = f"[U+{ord(character):04X}]"
    if not character.isprintable():
        return code
    letter, *marks = list(unicodedata.normalize("NFD", character))
    is_latin = character <= _LAST_LATIN_LETTER and letter.isascii() and all(one in _ACCENTS for one in marks)
    if is_latin or character in _IN_THE_FONT:
        return character
    # pdfLaTeX would stop at it, so there it shows as its code. XeLaTeX and LuaLaTeX read any character.
    return rf"\ifdefined\Umathcode {character}\else{code}\fi{{}}"


def document(tables: Sequence[Table], label: str) -> str:
    """A float for each table, or several where one would not fit a page."""
    floats: list[str] = []
    for table in tables:
        for first in range(0, len(table.rows), _ROWS_ON_A_PAGE):
            title = "Continued." if first else table.title
            part = Table(table.header, table.rows[first : first + _ROWS_ON_A_PAGE], title)
            floats.append(_float(part, f"{label}-{len(floats) + 1}" if floats else label))
    return _OPENING + "".join(floats) + _CLOSING


def _float(table: Table, label: str) -> str:
    name_width = "44mm" if len(table.header) > 4 else "60mm"
    lines = [
        r"\begin{table*}[tbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.15}",
        rf"\caption{{{escape(table.title)}}}\label{{tab:{label}}}\smallskip",
        rf"\begin{{tabular}}{{@{{}}p{{{name_width}}}{'r' * (len(table.header) - 1)}@{{}}}}",
        r"\hline",
        _row(table.header),
        r"\hline",
        *map(_row, table.rows),
        r"\hline",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: Sequence[object]) -> str:
    """Only the first cell has users' text. In the others, a figure's hyphen is a minus sign."""
    name, *figures = map(escape, cells)
    figures = [figure.replace("-", "$-$") if figure[:1] in "+-0123456789" else figure for figure in figures]
    # The command at the start also keeps a [ or * from being read as part of the \\ before it.
    return " & ".join([rf"\raggedright\hangindent=1em\relax {name}", *figures]) + r" \\"
