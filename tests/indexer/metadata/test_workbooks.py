"""Reading of .xlsx, .xls and .ods workbooks that other libraries wrote."""

from datetime import date
from zipfile import ZipFile

import openpyxl
import pytest
import xlwt
from odf import opendocument, table, text

from serupa.errors import SerupaError
from serupa.indexer.metadata.header import ColumnMapping
from serupa.indexer.metadata.reader import read_metadata_file
from serupa.messages import Interface, format_message

# Column name, value, number format, displayed text, expected text.
CELLS = [
    ("path", "a.png", "General", "a.png", "a.png"),
    ("inventory", 42, "0000", "0042", "0042"),
    ("coded", 1942, '"INV-"00\\/000', "INV-01/942", "INV-01/942"),
    ("padded", 42, "#0000", "0042", "0042"),
    ("dollars", 12, '"$"0', "$12", "12"),
    ("dotted", 120034, '00"."0000', "12.0034", "12.0034"),
    ("typed", "0042", "@", "0042", "0042"),
    ("year", 1950, "General", "1950", "1950"),
    ("ean", 4006381333931, "General", "4.00638E+12", "4006381333931"),
    ("price", 1011.9, "#,##0.00", "1,011.90", "1011.90"),
    ("accounting", 11.9, "#,##0.00_);(#,##0.00)", "11.90", "11.90"),
    ("debit", 11.9, "#,##0.00_);[Red](#,##0.00)", "11.90", "11.90"),
    ("euros", 11.9, '0.00 "EUR"', "11.90 EUR", "11.90"),
    ("exact", 0.1 + 0.234, "0.0", "0.3", "0.334"),
    ("share", 0.15, "0%", "15%", "15%"),
    ("seen", date(2024, 3, 4), "d/m/yy", "4/3/24", "2024-03-04"),
    ("sold", True, "General", "TRUE", "TRUE"),
]


def write_xlsx(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("Stock")
    sheet["B1"] = "Our stock"
    for column, (name, value, number_format, _, _) in enumerate(CELLS, start=2):
        sheet.cell(3, column, name)
        sheet.cell(4, column, value).number_format = number_format
    sheet["B5"] = "b.png"
    sheet.merge_cells("C4:C5")
    workbook.copy_worksheet(sheet).sheet_state = "hidden"
    workbook.save(path)


def write_xls(path):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Stock")
    sheet.write(0, 1, "Our stock")
    for column, (name, value, number_format, _, _) in enumerate(CELLS, start=1):
        sheet.write(2, column, name)
        style = xlwt.easyxf(num_format_str=number_format)
        sheet.write_merge(3, 3 + (name == "inventory"), column, column, value, style)
    sheet.write(4, 1, "b.png")
    workbook.save(path)


def write_ods(path):
    def make_cell(displayed_text, value=None, **attributes):
        match value:
            case bool():
                attributes |= {"valuetype": "boolean", "booleanvalue": "true"}
            case int() | float():
                attributes |= {
                    "valuetype": "percentage" if "%" in displayed_text else "float",
                    "value": value,
                }
            case date():
                attributes |= {"valuetype": "date", "datevalue": value.isoformat()}
        element = table.TableCell(**attributes)
        element.addElement(text.P(text=displayed_text))
        return element

    workbook, sheet = opendocument.OpenDocumentSpreadsheet(), table.Table(name="Stock")
    values = [
        make_cell(displayed_text, value, numberrowsspanned=1 + (name == "inventory"))
        for name, value, _, displayed_text, _ in CELLS
    ]
    for cells in (
        [make_cell("Our stock")],
        [],
        [make_cell(name) for name, *_ in CELLS],
        values,
        [make_cell("b.png")],
    ):
        sheet.addElement(row := table.TableRow())
        for element in (table.TableCell(), *cells, table.TableCell(numbercolumnsrepeated=16_000)):
            row.addElement(element)
    sheet.addElement(table.TableRow(numberrowsrepeated=1_000_000))
    workbook.spreadsheet.addElement(sheet)
    workbook.save(path)


@pytest.mark.parametrize("write_workbook", [write_xlsx, write_xls, write_ods])
def test_cells_are_read_as_displayed_but_unrounded(write_workbook, tmp_path):
    write_workbook(tmp_path / "stock.bin")
    first, second = read_metadata_file(tmp_path / "stock.bin").rows
    assert (first.line, first.path) == (4, "a.png")
    assert first.metadata == {name: expected_text for name, *_, expected_text in CELLS[1:]}
    assert (second.line, second.path, second.metadata) == (5, "b.png", {"inventory": "0042"})


def test_two_worksheets_with_paths_are_ambiguous(tmp_path):
    workbook = openpyxl.Workbook()
    for name in ("2023", "2024"):
        workbook.create_sheet(name).append(["path"])
        workbook[name].append([f"{name}.png"])
    workbook.save(tmp_path / "m.xlsx")
    with pytest.raises(SerupaError) as raised:
        read_metadata_file(tmp_path / "m.xlsx")
    message = format_message(raised.value, Interface.CLI)
    assert message == "m.xlsx has paths in '2023' and '2024'; choose one with --worksheet."
    with pytest.raises(SerupaError) as raised:
        read_metadata_file(tmp_path / "m.xlsx", None, ColumnMapping(worksheet="2025"))
    assert "give --worksheet one of" in format_message(raised.value, Interface.CLI)
    [row] = read_metadata_file(tmp_path / "m.xlsx", None, ColumnMapping(worksheet="2024")).rows
    assert row.path == "2024.png"


@pytest.mark.parametrize(("value", "cause"), [(date(1850, 6, 15), "a date"), ("=1+1", "a formula")])
def test_the_error_for_an_unreadable_cell_gives_its_location(tmp_path, value, cause):
    workbook = openpyxl.Workbook()
    workbook.active.append(["path", "made", "sku"])
    workbook.active.append(["a.png", value, 1])
    workbook.save(tmp_path / "m.xlsx")
    with pytest.raises(SerupaError, match=f"'made' on line 2 {cause}"):
        read_metadata_file(tmp_path / "m.xlsx")


def test_an_oversized_or_truncated_workbook_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD100000"] = "path", "outlier"
    workbook.save(tmp_path / "m.xlsx")
    with pytest.raises(SerupaError, match="exceeds the limit of 30,000,000 cells"):
        read_metadata_file(tmp_path / "m.xlsx")
    (tmp_path / "m.xlsx").write_bytes((tmp_path / "m.xlsx").read_bytes()[:2000])
    with pytest.raises(SerupaError, match="can't be read as a workbook"):
        read_metadata_file(tmp_path / "m.xlsx")


# Column name, value, number format, expected text.
TIME_CELLS = [
    ("path", "a.png", "General", "a.png"),
    ("unset", 0, "yyyy-mm-dd", None),
    ("midnight", 0, "h:mm", "00:00:00"),
    ("opens", 0.375, "h:mm", "09:00:00"),
    ("overtime", 1.5, "[h]:mm", "36:00:00"),
    ("deficit", -0.0625, "[h]:mm", "-1:30:00"),
    ("offset", -0.0625, "h:mm", "-1:30:00"),
    ("seen", 45355.5, "yyyy-mm-dd hh:mm", "2024-03-04 12:00:00"),
]


@pytest.mark.parametrize("extension", ["xlsx", "xls"])
def test_zero_dates_durations_and_errors(tmp_path, extension):
    xlsx, xls = openpyxl.Workbook(), xlwt.Workbook()
    sheet = xls.add_sheet("Stock")
    for column, (name, value, number_format, _) in enumerate([*TIME_CELLS, ("label", 0, "", 0)]):
        xlsx.active.cell(1, column + 1, name)
        sheet.write(0, column, name)
        if name == "label":
            xlsx.active.cell(2, column + 1, "#N/A")
            sheet.row(1).set_cell_error(column, "#N/A!")
        else:
            xlsx.active.cell(2, column + 1, value).number_format = number_format
            sheet.write(1, column, value, xlwt.easyxf(num_format_str=number_format))
    (xlsx if extension == "xlsx" else xls).save(tmp_path / "m.bin")
    [row] = read_metadata_file(tmp_path / "m.bin").rows
    assert row.label is None
    assert row.metadata == {name: expected for name, *_, expected in TIME_CELLS[1:] if expected}


def test_a_drop_down_from_another_worksheet_is_no_formula(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["path", "colour"])
    workbook.active.append(["a.png"])
    workbook.active["B2"].number_format = "0.00"
    workbook.save(tmp_path / "plain.xlsx")
    extension = b"""<extLst><ext uri="{CCE6A557-97BC-4b89-ADB6-D9C93CAAB3DF}">
        <x14:dataValidation xmlns:x14="urn:x14" xmlns:xm="urn:xm" type="list">
        <x14:formula1><xm:f>Lists!$A$1:$A$3</xm:f></x14:formula1><xm:sqref>B2</xm:sqref>
        </x14:dataValidation></ext></extLst></worksheet>"""
    with ZipFile(tmp_path / "plain.xlsx") as source, ZipFile(tmp_path / "m.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</worksheet>", extension))
    assert read_metadata_file(tmp_path / "m.xlsx").rows == [(2, "a.png", None, {}, None)]
