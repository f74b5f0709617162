"""Header detection in delimited tables."""

import pytest

from relightbench.io.files import File, FileError
from relightbench.io.tables import find_header, read_table_candidates


def parse_header(cells):
    columns = [cell.lower() if cell.lower() in ("name", "psnr") else "" for cell in cells]
    return columns if {"name", "psnr"} <= set(columns) else None


def read_table(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    return find_header(read_table_candidates(File(tmp_path, "table.csv"), 2**20), parse_header)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
def test_header_is_found_below_titles_with_any_delimiter(tmp_path, delimiter):
    text = "\ufeffResults\r\n\r\nName,PSNR,Remark\r\nours,20.5,new\r\n,,\r\ntheirs\r\n"
    table = read_table(tmp_path, text.replace(",", delimiter))
    assert table.headings == ["Name", "PSNR", "Remark"]
    assert table.rows == [
        (4, {"name": "ours", "psnr": "20.5"}),
        (6, {"name": "theirs", "psnr": ""}),
    ]
    assert read_table(tmp_path, f"ours{delimiter}20.5") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,psnr,PSNR\na,1,2", "two columns for the psnr"),
        ("name,psnr\n", "no rows"),
        ("name,psnr,\na,20,5", "more cells than headings on line 2"),
    ],
)
def test_ambiguous_tables_are_rejected(tmp_path, text, message):
    with pytest.raises(FileError, match=message):
        read_table(tmp_path, text)
