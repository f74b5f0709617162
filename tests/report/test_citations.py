"""`table --cite`: units, number formats, and a table's own CSV as input."""

import pytest

import relightbench
from relightbench import RelightbenchError
from tests.report.support import read_csv, write_run

COLUMNS = "psnr,ssim,parameters,flops,macs,memory,time"


@pytest.fixture
def cite(tmp_path):
    """Return a function that cites a file's text, and returns the quoted rows of the CSV."""
    run = write_run(tmp_path, "drn", 16)

    def cite_text(text, *other_entries):
        (tmp_path / "rows.csv").write_text(text, encoding="utf-8")
        entries = [run, *other_entries]
        out = tmp_path / "table.csv"
        relightbench.table(entries, columns=COLUMNS, cite=tmp_path / "rows.csv", out=out)
        return read_csv(out)[len(entries) :]

    return cite_text


@pytest.mark.parametrize(
    ("heading", "text", "key", "expected"),
    [
        ("PSNR (dB) ↑", "17.50", "psnr", "17.50"),
        ("psnr", "1.759E+01", "psnr", "17.59"),
        ("psnr", "17.591", "psnr", "17.591"),
        ("psnr", "30,5", "psnr", "30.5"),
        ("psnr", "17.5 ± 0.20", "psnr_deviation", "0.20"),
        ("psnr", "17.5 dB", "psnr", "17.5"),
        ("ssim", "0,596", "ssim", "0.596"),
        ("ssim", "\N{MINUS SIGN}0.1", "ssim", "-0.1"),
        ("SSIM (%)", "85.2", "ssim", "0.852"),
        ("SSIM", "85.2%", "ssim", "0.852"),
        ("Time (s)", "0.5", "time", "500"),
        ("Time (ms)", "0.5", "time", "0.5"),
        ("Runtime [s/image]", "0.017", "time", "17"),
        ("time", "2 min", "time", "120000.0"),
        ("Parameters (K)", "850", "parameters", "0.850"),
        ("Params (M)", "1.20", "parameters", "1.20"),
        ("#Params", "1.2B", "parameters", "1200"),
        ("parameters", "1,234,567", "parameters", "1.234567"),
        ("Params (K)", "1.234,5", "parameters", "1.2345"),
        ("GFLOPs", "1,234.5", "flops", "1234.5"),
        ("GFLOPs", "1\N{NO-BREAK SPACE}500,5", "flops", "1500.5"),
        ("TFLOPs", "1.5", "flops", "1500"),
        ("FLOPs (M)", "250", "flops", "0.250"),
        ("GMACs", "26.01", "macs", "26.01"),
        ("Memory (GiB)", "2", "memory", "2147"),
    ],
)
def test_stated_units_and_number_formats_are_converted(cite, heading, text, key, expected):
    (row,) = cite(f"Method;{heading};Source\nOther;{text};Li et al.\n")
    assert row[key] == expected
    assert row["source"] == "Quoted from: Li et al."


def test_other_numbers_decide_what_a_comma_means(cite):
    assert cite('name,psnr,GFLOPs\nA,17.59,"1,234"\n')[0]["flops"] == "1234"
    assert cite("name;psnr;GFLOPs\nA;17,59;1,234\n")[0]["flops"] == "1.234"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name,GFLOPs\nA,"1,234"', "column 'GFLOPs' on line 2; that could be 1.234 or 1234"),
        ("name;psnr;GFLOPs\nA;17,59;1.234", "could be 1.234 or 1234"),
        ("name,time\nA,0.5", "column 'time' on line 2; state its unit"),
        ("name,parameters\nA,850", "column 'parameters' on line 2; state its unit"),
        ("name,Time (fps)\nA,30", "'fps' is not a unit of time"),
        ("name,Time (s)\nA,30 ms", "contradicts"),
        ("name,LPIPS (x100)\nA,30", "'x100' is not a unit of lpips"),
        ("name,ssim\nA,85.2", "SSIM is from -1 to 1"),
        ("name,psnr,PSNR-Y\nA,1,2", "unknown column 'PSNR-Y'"),
        ("name,psnr,FPS\nA,1,2", "unknown column 'FPS'"),
        ("name,psnr,PSNR (dB)\nA,1,2", "two columns for the psnr"),
        ("name,psnr\nA,17\nTotal,17", "summary row 'Total' on line 3"),
        ("name,psnr\nA,17\nAverage:,17", "summary row"),
        ("name,psnr\nA,17\nA,18", "'A' again on line 3"),
        ("name,psnr\nA,17.5\n```", "no score for '```' on line 3"),
        ("name,psnr\n,17.5", "no name on line 2"),
        ("name,psnr\nA,1.2.3", "write a number"),
        ("name,psnr\nA,17,5", "more cells than headings"),
        ("name,psnr,benchmark\nA,17,cl3an", "the benchmark 'cl3an' for 'A'"),
        ("A,17.5", "needs a header"),
    ],
)
def test_ambiguous_or_unknown_content_is_rejected(cite, text, message):
    with pytest.raises(RelightbenchError) as error:
        cite(text)
    assert message in str(error.value)


def test_rows_need_a_benchmark_when_the_table_has_several(cite, tmp_path):
    other = write_run(tmp_path, "unet", 16, benchmark="wsrd-plus")
    with pytest.raises(RelightbenchError, match="one of aim2020-1, wsrd-plus"):
        cite("name,psnr\nA,17\n", other)
    rows = cite("name,dataset,psnr\nA,WSRD+,25\nA,aim2020-1,17\n", other)
    assert {row["benchmark"]: row["psnr"] for row in rows} == {"aim2020-1": "17", "wsrd-plus": "25"}


def test_a_tables_own_csv_is_cited_with_the_same_values(tmp_path):
    training = {"preset": "quick", "settings": {"width": 8}}
    entries = {
        "=A": write_run(tmp_path, "drn", 16, 17.2, training=training),
        "B": [
            write_run(tmp_path, "unet", 15, training={"settings": {"width": 4}}),
            write_run(tmp_path, "other", 25, benchmark="wsrd-plus"),
        ],
    }
    first = tmp_path / "first.csv"
    relightbench.table(entries, columns=COLUMNS, published=True, ablation=True, out=first)
    relightbench.table(entries, columns=COLUMNS, cite=first, out=tmp_path / "second.csv")
    keys = ["method", "benchmark", "psnr_deviation", *COLUMNS.split(",")]
    expected = [[row[key] for key in keys] for row in read_csv(first)]
    quoted = read_csv(tmp_path / "second.csv")[3:]
    assert [[row[key] for key in keys] for row in quoted] == expected
    assert quoted[0]["remarks"] == "preset=quick, width=8"
