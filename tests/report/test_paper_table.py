"""`table`: rows, marks, remarks, benchmarks side by side, costs and ablations."""

import pytest

import relightbench
from relightbench import RelightbenchError
from tests.report.support import COST, create_result, read_csv, read_markdown_rows, write_run
from tests.support import run_cli


@pytest.fixture
def make_table(tmp_path):
    """Return a function that runs `table`, and returns the Markdown rows and the whole file."""

    def run_table(*arguments):
        path = tmp_path / "table.md"
        run_cli("table", *arguments, "--out", path)
        return read_markdown_rows(path), path.read_text(encoding="utf-8")

    return run_table


def test_labels_order_and_marks(tmp_path, make_table):
    entries = [
        f"a=b & c={write_run(tmp_path, 'wdrn', 10)}",
        f"U-Net={write_run(tmp_path, 'unet', 16.5, 16, 17)}",
        f"Ours={write_run(tmp_path, 'drn', 16, 17, 18)}",
    ]
    rows, text = make_table(*entries, "--columns", "psnr,parameters", "--published")
    assert rows[1:4] == [
        ["a=b &amp; c", "11.38", "1.23"],
        ["U-Net", "<u>17.88</u> ±0.50", "1.23"],
        ["Ours", "**18.38**† ±1.00", "1.23"],
    ]
    assert ["DRN", "17.59 (+0.79)", "-"] in rows
    assert "states neither" in text
    assert "WDRN" not in text  # It was published on the test split.
    (caption,) = [line for line in text.splitlines() if line.startswith("Results on")]
    assert caption == (
        "Results on AIM 2020 track 1 (validation, 12 cases). Best in bold, second underlined. "
        "†: lead not significant (paired test, 5% level). Mean ± standard deviation over 3 seeds; "
        "other rows are single runs. Quoted rows are not ranked; in brackets, our result minus "
        "theirs."
    )
    run_cli("table", *entries[::2], "--out", tmp_path / "table.csv")
    assert [row["psnr_mark"] for row in read_csv(tmp_path / "table.csv")] == ["second", "best"]


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        ({}, "CFRN"),
        ({"preset": "quick"}, "CFRN (quick preset)"),
        ({"preset": "default, unfinished"}, "CFRN (unfinished)"),
        (
            {"preset": "modified paper", "changed": {"width": 8, "mirror": False}},
            "CFRN (width=8, mirror=false)",
        ),
        ({"preset": "modified paper"}, "CFRN (modified recipe)"),
        ({"preset": "quick", "budget": 30, "training_set": "none", "parameters": 0}, "CFRN"),
        ({"arguments": {"steps": 50}}, "CFRN (steps=50)"),
        ({"budget": 30.0}, "CFRN (trained for 30 s)"),
        ({"stand_in_backbones": True}, "CFRN (randomly initialised backbones)"),
        ({"training_fraction": 2 / 3}, "CFRN (66% of the training data)"),
        ({"training_fraction": 0.999}, "CFRN (99% of the training data)"),
        ({"training_set": "synthetic, 9 scenes"}, "CFRN (trained on synthetic)"),
        ({"training_set": "VIDIT, starting from a"}, "CFRN (trained starting from a)"),
        ({"enlargement": "ratio"}, "CFRN (ratio upsampling)"),
        ({"enlargement": "bicubic"}, "CFRN"),
        ({"clamped_fraction": 0.4}, "CFRN (clamped outputs)"),
        ({"preset": "shipped", "settings": {"depth": True}}, "CFRN (extra data, uses depth)"),
    ],
)
def test_a_row_names_what_differs_from_the_published_method(
    tmp_path, make_table, training, expected
):
    rows, _ = make_table(f"CFRN={write_run(tmp_path, 'cfrn', 16, training=training)}")
    assert rows[1][0] == expected


def test_a_row_names_what_differs_from_its_neighbours(tmp_path, make_table):
    trainings = {
        "A": {"training_set": "VIDIT, 300 scenes, 40 lights", "stage_steps": [500, 500]},
        "B": {"training_set": "VIDIT, 200 scenes, 1 light", "stage_steps": [90]},
    }
    entries = [
        f"{label}={write_run(tmp_path / label, 'drn', 16, training=training)}"
        for label, training in trainings.items()
    ]
    rows, _ = make_table(*entries)
    assert [row[0] for row in rows[1:]] == [
        "A (1,000 steps, trained on 300 scenes)",
        "B (90 steps, trained on 200 scenes)",
    ]


@pytest.mark.parametrize(("inference_size", "is_upsampled"), [(0, True), (65536, False)])
def test_results_of_0_2_state_their_working_size_and_real_upsampling(
    tmp_path, inference_size, is_upsampled
):
    cost = {key: value for key, value in COST.items() if key != "flops_size"}
    training = {"enlargement": "ratio", "settings": {"size": 64, "inference_size": inference_size}}
    run = write_run(tmp_path, "drn", 16, training=training, cost=cost)
    text = relightbench.table(run, columns="flops")
    assert ("ratio upsampling" in text) == is_upsampled
    assert ("ratio upsampling" in run_cli("leaderboard", run).stdout) == is_upsampled
    side = 64 if is_upsampled else 1024
    assert f"FLOPs at {side}\N{MULTIPLICATION SIGN}{side}." in text


def test_costs_state_their_size_and_print_a_dash_when_unknown(tmp_path, make_table):
    unknown = COST | {"parameters": None, "flops": None, "peak_bytes": None}
    runs = [write_run(tmp_path, "drn", 16), write_run(tmp_path, "api", 16, cost=unknown)]
    rows, text = make_table(*runs, "--columns", "parameters,flops,macs,memory,time")
    assert rows == [
        ["Method", "Params (M)", "GFLOPs", "GMACs", "Memory (MB)", "Time (ms)"],
        ["drn-seed0", "1.23", "8.00", "4.00", "50", "20.0"],
        ["api-seed0", "-", "-", "-", "-", "20.0"],
    ]
    caption = "FLOPs and MACs at 256x256. Time and memory per 1024x1024 image on H100."
    assert caption in text.replace("\N{MULTIPLICATION SIGN}", "x")
    runs.append(write_run(tmp_path, "big", 16, cost=COST | {"flops_size": [512, 384]}))
    rows, _ = make_table(*runs, "--columns", "macs")
    cells = [row[1].replace("\N{MULTIPLICATION SIGN}", "x") for row in rows[1:]]
    assert cells == [r"4.00 \@256x256", "-", r"4.00 \@512x384"]


def test_entries_with_one_label_form_one_row_across_benchmarks(tmp_path, make_table):
    shadows = {"benchmark": "wsrd-plus", "training": {"preset": "quick"}}
    entries = [
        f"Ours={write_run(tmp_path / 'aim', 'ours', 20)}",
        f"Rival={write_run(tmp_path / 'wsrd', 'rival', 30, benchmark='wsrd-plus')}",
        f"DRN={write_run(tmp_path / 'aim', 'drn', 16)}",
        f"Ours={write_run(tmp_path / 'wsrd', 'ours', 24, **shadows)}",
    ]
    rows, text = make_table(*entries, "--columns", "psnr,parameters", "--published")
    assert rows[:4] == [
        ["Method", "AIM 2020 track 1: PSNR ↑", "WSRD+: PSNR ↑", "Params (M)"],
        ["Ours (on WSRD+: quick preset)", "**21.38**", "<u>25.38</u>", "1.23"],
        ["Rival", "-", "**31.38**", "1.23"],
        ["DRN", "<u>17.38</u>", "-", "1.23"],
    ]
    assert ["ShadowFormer (shadow mask)", "-", "25.44", "-"] in rows
    assert text.count("Signature of") == 2
    assert "metric variants unknown" in make_table(*entries, "--published")[1]
    ours = {"Ours": [tmp_path / "aim/ours", tmp_path / "wsrd/ours"]}
    assert relightbench.table(ours, columns="psnr").splitlines()[:2] == [
        "                               AIM 2020 track 1  WSRD+",
        "Method                         PSNR ↑            PSNR ↑",
    ]


def test_a_label_merges_seeds_and_rejects_other_duplicates(tmp_path):
    run = write_run(tmp_path, "drn", 16, 18)
    assert "18.38 ±1.41" in relightbench.table([f"A={run}/seed0", f"A={run}/seed1"])
    with pytest.raises(RelightbenchError, match="label A needs one entry for each benchmark"):
        relightbench.table([f"A={run}/seed0", f"A={write_run(tmp_path, 'unet', 16)}"])


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"synthetic": True}, ["--published"], "on synthetic scenes"),
        ({"training": {"limit": 12}}, ["--published"], "on a subset"),
        ({"split": "holdout"}, ["--published"], "no rows were published on holdout"),
        ({}, ["--columns", "lpips"], "no column 'lpips'"),
        ({}, ["--ablation"], "settings differ"),
        ({}, ["--label", "a}b"], "label may hold"),
        ({}, ["--out", "table.pdf"], "got table.pdf"),
    ],
)
def test_invalid_requests_are_rejected(tmp_path, fields, flags, message):
    run = write_run(tmp_path, "drn", 16, **fields)
    assert message in run_cli("table", run, *flags, exit_code=1).stderr


def test_entries_on_one_split_need_one_signature(tmp_path):
    first = write_run(tmp_path, "drn", 16)
    signature = create_result("unet", 16).signature.replace("gaussian", "uniform")
    second = write_run(tmp_path, "unet", 16, signature=signature, split="validation_gt")
    assert "not scored alike" in run_cli("table", first, second, exit_code=1).stderr


def test_an_ablation_has_a_column_for_each_varied_setting(tmp_path, make_table):
    base = {"width": 32, "mirror": True, "size": 512}
    entries = []
    for label, changed in [("Full", {}), ("B", {"mirror": False}), ("C", {"width": 8})]:
        preset = "modified paper" if changed else "paper"
        training = {"settings": base | changed, "changed": changed, "preset": preset}
        entries.append(f"{label}={write_run(tmp_path / label, 'drn', 16, training=training)}")
    rows, _ = make_table(*entries, "--ablation", "--columns", "parameters")
    assert [row[:3] for row in rows] == [
        ["Method", "width", "mirror"],
        ["Full", "32", "✓"],
        ["B", "32", ""],
        ["C", "8", "✓"],
    ]


def test_only_typed_labels_are_raw_and_only_on_request(tmp_path):
    label = r"Ours$_\alpha$~\cite{x}"
    named = tmp_path / "named"
    create_result("drn", 16, name=r"\input{evil}").write(named)
    entries = [f"{label}={write_run(tmp_path, 'unet', 16)}", named]
    relightbench.table(entries, out=tmp_path / "escaped.tex")
    assert r"\cite" not in (tmp_path / "escaped.tex").read_text()
    run_cli("table", *entries, "--raw-labels", "--label", "tab:main", "--out", tmp_path / "raw.tex")
    text = (tmp_path / "raw.tex").read_text()
    assert label in text
    assert r"\label{tab:main}" in text
    assert r"\input" not in text
