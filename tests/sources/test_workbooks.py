import zipfile
from datetime import datetime, time, timedelta
from pathlib import Path
from xml.sax.saxutils import escape

import psutil
import pytest
from source_rows import faults, read, values

from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.rows import Source
from mlx_dataprep.sources.workbook_loader import cell_text

SCHEMAS = "http://schemas.openxmlformats.org"
MAIN, LINKS = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main"', f"{SCHEMAS}/officeDocument/2006/relationships"
STYLES = '<xf numFmtId="0"/><xf numFmtId="22"/><xf numFmtId="46"/>'  # general, date and time, duration
FAQ = {1: ["Question", "Answer"], 2: ["Area code?", "007"], 3: ["How many?", 12]}
FAQ_ROWS = [{"Question": "Area code?", "Answer": "007"}, {"Question": "How many?", "Answer": "12"}]


def zipped(name, parts):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for part, text in parts.items():
            archive.writestr(part, text)
    return name


def xlsx(*sheets, merged=(), hidden=(), shared="", name="a.xlsx"):
    """Each sheet maps a row's number to its cells. A tuple is a cell's attributes and its XML."""

    def cell(place, value):
        if isinstance(value, str):
            value = 't="inlineStr"', f"<is><t>{escape(value)}</t></is>"
        attributes, inner = value if isinstance(value, tuple) else ("", f"<v>{value}</v>")
        return f'<c r="{place}" {attributes}>{inner}</c>'

    def row(number, cells):
        cells = cells.items() if isinstance(cells, dict) else zip("ABCDEF", cells, strict=False)
        return f'<row r="{number}">{"".join(cell(f"{c}{number}", v) for c, v in cells if v is not None)}</row>'

    def links(*targets):
        listed = (
            f'<Relationship Id="r{n}" Type="{LINKS}/{kind}" Target="{to}"/>' for n, (kind, to) in enumerate(targets)
        )
        return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{"".join(listed)}</Relationships>'

    numbers, merges = range(len(sheets)), "".join(f'<mergeCell ref="{each}"/>' for each in merged)
    states = ["hidden" if n in hidden else "visible" for n in numbers]
    entries = "".join(f'<sheet name="Tab {n}" sheetId="{n + 1}" state="{states[n]}" r:id="r{n}"/>' for n in numbers)
    parts = {
        "_rels/.rels": links(("officeDocument", "xl/workbook.xml")),
        "xl/_rels/workbook.xml.rels": links(*(("worksheet", f"worksheets/{n}.xml") for n in numbers)),
        "xl/workbook.xml": f'<workbook {MAIN} xmlns:r="{LINKS}"><sheets>{entries}</sheets></workbook>',
        "xl/styles.xml": f"<styleSheet {MAIN}><cellXfs>{STYLES}</cellXfs></styleSheet>",
        "xl/sharedStrings.xml": f"<sst {MAIN}><si><t>{shared}</t></si></sst>",
    }
    for n, sheet in enumerate(sheets):
        data = f"<sheetData>{''.join(row(*each) for each in sheet.items())}</sheetData>"
        parts[f"xl/worksheets/{n}.xml"] = f"<worksheet {MAIN}>{data}<mergeCells>{merges}</mergeCells></worksheet>"
    return zipped(name, parts)


def ods(rows):
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    body = f'<office:body><office:spreadsheet><table:table table:name="FAQ">{rows}</table:table></office:spreadsheet>'
    content = f"<office:document-content {spaces}>{body}</office:body></office:document-content>"
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    return zipped("a.ods", {"mimetype": kind, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def ods_row(*cells, down=1, across=1):
    def cell(value):
        kind = 'string"' if isinstance(value, str) else f'float" office:value="{value}"'
        start = f'<table:table-cell table:number-columns-repeated="{across}" office:value-type="{kind}>'
        return f"{start}<text:p>{value}</text:p></table:table-cell>"

    return f'<table:table-row table:number-rows-repeated="{down}">{"".join(map(cell, cells))}</table:table-row>'


def test_titles_and_empty_rows_are_skipped_and_lines_are_row_numbers():
    sheet = {2: [None, "Shop FAQ"], 4: [None, " Question", "Answer"], 5: [None, *FAQ[2]], 6: [" "], 9: [None, *FAQ[3]]}
    assert read(xlsx(sheet | {10: sheet[4]})) == [(5, FAQ_ROWS[0]), (9, FAQ_ROWS[1])]


def test_ods_xls_and_a_misnamed_workbook():
    assert values(ods("".join(ods_row(*cells) for cells in FAQ.values()))) == FAQ_ROWS
    assert values(xlsx(FAQ, name="a.csv")) == FAQ_ROWS
    rows = read(str(Path(__file__).with_name("faq.xls")))
    assert [(line, row["Answer"], row["Topic"]) for line, row in rows] == [
        (4, "007", "Orders"),
        (5, "12", "Orders"),
        (6, "4.1", ""),
        (7, "TRUE", ""),
        (8, "2026-03-01", ""),
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (12.0, "12"),
        (-0.0, "0"),
        (1e15, "1000000000000000"),
        (1234567890120001.0, "1234567890120001"),
        (0.1 + 0.2, "0.3"),
        (3.141592653589793, "3.141592653589793"),
        (0.00001, "0.00001"),
        (1e300, "1e+300"),
        (float("nan"), "nan"),
        (False, "FALSE"),
        (datetime(2026, 3, 1, 9, 10, 0, 250000), "2026-03-01 09:10:00.250"),
        (time(9, 10), "09:10:00"),
        (timedelta(hours=36, seconds=5), "36:00:05"),
        ("PT36H10M00S", "36:10:00"),
    ],
)
def test_cells_as_text(value, text):
    assert cell_text(value) == text


def test_dates_formulas_and_errors():
    cells = [('s="1"', "<v>46082.375</v>"), ('t="b"', "<v>1</v>"), ("", "<f>1+1</f><v>2</v>")]
    cells += [('t="str"', '<f>""</f><v></v>'), ('t="e"', "<f>1/0</f><v>#DIV/0!</v>"), ("", "<f>A1</f><v/>")]
    name = xlsx({1: FAQ[1]} | {number: ["Q", cell] for number, cell in enumerate(cells, 2)})
    assert [row["Answer"] for row in values(name)] == ["2026-03-01 09:00:00", "TRUE", "2", "", "", ""]
    error, formula = faults(name)
    assert (error.rule, error.line, formula.line) == ("cell-without-value", 6, 7)
    assert "B6 holds the error #DIV/0!" in error.message and "never calculated" in formula.message


def test_a_duration_out_of_range_is_located():
    with pytest.raises(SourceError, match="row 4 holds a date or a duration"):
        read(xlsx(FAQ | {4: ["How long?", ('s="2"', "<v>9e9</v>")]}))


def test_a_cell_merged_downwards_counts_in_each_row():
    sheet = {1: ["Title"], 2: ["system", "question", "answer"], 3: ["Be brief.", "a", "b"], 4: [None, "c", "d"]}
    rows = values(xlsx(sheet | {6: [None, "e", "f", "a note"]}, merged=["A1:C1", "A3:A5"]))
    assert [list(row.values()) for row in rows] == [
        ["Be brief.", "a", "b"],
        ["Be brief.", "c", "d"],
        ["", "e", "f", "a note"],
    ]


def test_several_sheets_with_data_are_named():
    other = {1: ["text"], 2: ["Hello"]}
    assert values(xlsx({}, FAQ, other, hidden=[2])) == FAQ_ROWS
    with pytest.raises(UsageError, match=r"'Tab 0', 'Tab 2'.*--sheet"):
        read(xlsx(FAQ, {}, other))
    assert values("a.xlsx", sheet="tab 2") == [{"text": "Hello"}]
    with pytest.raises(UsageError, match="no sheet 'Tab2'"):
        read("a.xlsx", sheet="Tab2")


BOMBS = {
    "compressed": lambda: xlsx({1: ["x" * 2**26]}),
    "farthest cell": lambda: xlsx(FAQ | {1048576: {"XFD": 1}}),
    "far cell": lambda: xlsx(FAQ | {1048576: {"BZ": 1}}),
    "repeated string": lambda: xlsx({n: [('t="s"', "<v>0</v>")] for n in range(1, 2000)}, shared="x" * 2**20),
    "repeated cells": lambda: ods(ods_row("text " * 10, down=50_000, across=1000)),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_workbook_that_expands_absurdly_is_refused(monkeypatch, bomb):
    monkeypatch.setattr("mlx_dataprep.sources.workbooks.MEMORY_ALLOWANCE", 2**26)
    with pytest.raises(SourceError, match=r"expands.*save the sheet as CSV"):
        read(BOMBS[bomb]())


@pytest.mark.parametrize(
    ("part", "said"),
    [("photo.jpg", "no data files"), ("word/document.xml", "Word"), ("xl/workbook.xml", "as a workbook")],
)
def test_other_archives_say_what_they_are(part, said):
    with pytest.raises(SourceError, match=said):
        read(zipped("a.xlsx", {part: "{}"}))


def test_the_loader_ends_with_a_reading_that_is_abandoned():
    before = set(psutil.Process().children())
    rows = iter(Source(DatasetSpec(xlsx({n: [f"row {n}" * 20] for n in range(1, 3000)}))))
    next(rows)
    [loader] = set(psutil.Process().children()) - before
    rows.close()
    assert not loader.is_running()


def test_in_a_folder_workbooks_count_only_without_other_data():
    Path("data").mkdir()
    xlsx(FAQ, name="data/faq.xlsx")
    Path("data/~$faq.xlsx").write_text("Excel's lock")
    Path("data/README.md").write_text("About the data")
    assert values("data") == FAQ_ROWS
    Path("data/rows.jsonl").write_text('{"text": "a"}')
    assert values("data") == [{"text": "a"}]
