"""Total a sales CSV by quarter, name the best region and draw chart.png.

Usage: python analyse.py FILE [ENCODING]

FILE needs the columns quarter, region and revenue. ENCODING is for a file that is not
Unicode: gbk, shift_jis, cp1252 and so on.
"""

import codecs
import csv
import io
import re
import sys
import unicodedata
from pathlib import Path

import pandas as pd

COLUMNS = ["quarter", "region", "revenue"]
QUARTER = re.compile(r"(?:(\d{4})[-/ ]?)?Q([1-4])(?:[-/ ]?(\d{4}))?", re.IGNORECASE)
TOTAL = "(?i)(grand |sub-?)?totals?|合计|总计|小计"
# By decimal mark: 1,234.50 and 1.234,50. Spaces and apostrophes group in both.
AMOUNT = {
    ".": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([, ']\d{3})+)(\.\d+)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([. ']\d{3})+)(,\d+)?([eE][-+]?\d+)?"),
}

Rows = dict[int, list[str]]  # The cells of COLUMNS, by line number.


def read_text(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    if data.startswith(b"PK\x03\x04"):
        raise ValueError("this is a workbook or an archive; save it as CSV")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode(encoding or ("utf-16" if is_utf16 else "utf-8"))
    except UnicodeError:
        # Legacy encodings cannot be told apart, and a wrong guess garbles the names.
        raise ValueError(
            f"not {encoding or 'UTF-8'}; name its encoding after the file name, "
            "such as gbk or cp1252, or save it as CSV UTF-8"
        ) from None
    return text.lstrip("\ufeff")


def tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def read_rows(text: str) -> Rows:
    """Find the header, under any title and with any usual delimiter, and read on."""
    for delimiter in ",;\t|":
        lines = io.StringIO(text, newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        headers = ([tidy(cell).lower() for cell in row] for row in reader)
        if header := next((row for row in headers if set(COLUMNS) <= set(row)), None):
            break
    else:
        raise ValueError(f"no header line names the columns {', '.join(COLUMNS)}")
    if any(header.count(name) > 1 for name in COLUMNS):
        raise ValueError(f"the header must name each of {', '.join(COLUMNS)} once")

    rows: Rows = {}
    # Strict, or a quote left open would swallow the lines after it.
    body = csv.reader(lines, reader.dialect, strict=True)
    for row in body:
        cells, line = [tidy(cell) for cell in row], reader.line_num + body.line_num
        if not any(cells):
            continue
        # An unquoted 1,234.50 pushes the cells after revenue to the right.
        surplus = cells[len(header) :]
        if any(surplus) or (surplus and header[-1] != "revenue"):
            raise ValueError(f"line {line}: too many cells; quote any {delimiter!r}")
        named = dict(zip(header, cells, strict=False))
        if missing := [name for name in COLUMNS if not named.get(name)]:
            raise ValueError(f"line {line}: no {missing[0]}; fill it in or drop it")
        rows[line] = [named[name] for name in COLUMNS]
    if not rows:
        raise ValueError("no sales under the header")
    return rows


def parse_quarter(line: int, cell: str) -> str:
    """Spell a quarter one way, which also sorts by time."""
    if not (match := QUARTER.fullmatch(cell)):
        raise ValueError(f"line {line}: {cell!r} is not a quarter such as 2025-Q1")
    year = match[1] or match[3]
    return f"{year}-Q{match[2]}" if year else f"Q{match[2]}"


def to_float(cell: str, mark: str) -> float:
    return float(re.sub("[., ']".replace(mark, ""), "", cell).replace(",", "."))


def parse_amounts(cells: dict[int, str]) -> list[float]:
    """Read the column with the one decimal mark that suits all of it."""
    marks = set(AMOUNT)
    for line, cell in cells.items():
        marks = {mark for mark in marks if AMOUNT[mark].fullmatch(cell)}
        if not marks:
            raise ValueError(f"line {line}: write {cell!r} as a number like 1234.50")
    readings = [[to_float(cell, mark) for cell in cells.values()] for mark in marks]
    for line, first, other in zip(cells, readings[0], readings[-1], strict=True):
        if first != other:
            raise ValueError(
                f"line {line}: {cells[line]!r} could be {first:g} or {other:g}; "
                "save amounts with two decimals or without thousands separators"
            )
    return readings[0]


def load(path: Path, encoding: str | None = None) -> pd.DataFrame:
    rows = read_rows(read_text(path, encoding))
    sales = pd.DataFrame.from_dict(rows, orient="index", columns=COLUMNS)
    sales["quarter"] = [parse_quarter(*item) for item in sales["quarter"].items()]
    sales["revenue"] = parse_amounts(sales["revenue"].to_dict())
    # "north" and "North" are one region, spelled as it first appears.
    regions = sales["region"].groupby(sales["region"].str.casefold())
    sales["region"] = regions.transform("first")
    if (totals := sales.index[sales["region"].str.fullmatch(TOTAL)]).size:
        raise ValueError(f"line {totals[0]}: drop this total, or it is counted twice")
    return sales


def report(sales: pd.DataFrame) -> None:
    table = sales.pivot_table("revenue", "quarter", "region", "sum", fill_value=0)
    print("Revenue by quarter")
    for quarter, total in table.sum(axis="columns").items():
        print(f"  {quarter:<8}{total:>14,.2f}")
    by_region = table.sum().round(2)
    best = by_region.index[by_region == by_region.max()]
    print(f"Best region: {' and '.join(best)} ({by_region.max():,.2f})")

    axes = table.plot.bar(title="Revenue by quarter", xlabel="", rot=0)
    axes.figure.savefig("chart.png", dpi=150, bbox_inches="tight")
    print("Wrote chart.png")


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    try:
        sales = load(Path(sys.argv[1]), *sys.argv[2:])
    except OSError as error:
        sys.exit(f"{sys.argv[1]}: {error.strerror}")
    except csv.Error as error:
        sys.exit(f"{sys.argv[1]}: {error}; check that its quotes are paired")
    except (ValueError, LookupError) as error:
        sys.exit(f"{sys.argv[1]}: {error}")
    report(sales)


if __name__ == "__main__":
    main()
