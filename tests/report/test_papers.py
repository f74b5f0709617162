"""A paper's figure, and tables and figure compiled in a two-column article."""

import re
import shutil

import pytest

import relightbench
from relightbench import RelightbenchError
from relightbench.scoring.metric_collection import MetricCollection
from tests.report.support import run_program, write_run
from tests.support import FAST_METRICS, load_image, run_cli, train_tiny_model

needs_latex = pytest.mark.skipif(
    not all(map(shutil.which, ["pdflatex", "pdffonts"])), reason="needs pdflatex and Poppler"
)
ARTICLE = r"""
\documentclass[twocolumn]{article}
\usepackage[margin=0.8in]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
See Tables~\ref{tab:main} and~\ref{tab:ablation}.
\input{main}
\input{ablation}
\begin{figure*}
\includegraphics[width=\textwidth]{figure}
\caption{\protect\input{figure-pdf-caption}}
\end{figure*}
\begin{thebibliography}{9}
\bibitem{drn} First entry.
\bibitem{other} Second entry.
\end{thebibliography}
\end{document}
"""


def test_a_figure_spreads_its_cases_and_rejects_private_truth(rendered, tmp_path, monkeypatch):
    result = train_tiny_model("white-balance", rendered, tmp_path / "run", track=3)
    train_tiny_model("copy", rendered, tmp_path / "private", split="test")
    monkeypatch.setattr(
        MetricCollection, "prepare_targets", lambda *_: pytest.fail("a stored run needs no scoring")
    )
    options = {"data": rendered.path, "metrics": "psnr,ssim", "out": tmp_path / "figure.png"}
    names = [item["name"] for item in sorted(result.items, key=lambda item: -item["ssim"])]
    caption = relightbench.figure({"Ours": tmp_path / "run"}, items=2, **options)
    assert f": {names[3]}, {names[9]}." in caption
    caption = relightbench.figure([tmp_path / "run"], items="pair003", zoom=(1, 2, 9), **options)
    assert "by hand: Pair003" in caption
    assert (load_image(tmp_path / "figure.png") == (255, 42, 42)).all(axis=2).any()
    for split in (None, "test"):
        with pytest.raises(RelightbenchError, match="private"):
            relightbench.figure([tmp_path / "private"], split=split, **options)


def write_main_table(directory):
    """Write a table on two benchmarks with three seeds, published rows and a cited one."""
    entries = []
    for benchmark, offset in [("aim2020-1", 0), ("wsrd-plus", 8)]:
        for label, method, level in [(r"DRN~\cite{drn}", "drn", 16), (r"Ours$_\beta$", "ours", 17)]:
            levels = [level + offset + shift for shift in (0, 0.1, 0.3)]
            run = write_run(directory / benchmark, method, *levels, benchmark=benchmark)
            entries.append(f"{label}={run}")
    cited = directory / "cited.csv"
    cited.write_text("Method,Benchmark,PSNR,Params (K)\nOther~\\cite{other},wsrd-plus,25.1,850\n")
    flags = ["--published", "--cite", cited, "--raw-labels", "--label", "tab:main"]
    flags += ["--columns", "psnr,ssim,parameters,macs", "--out", directory / "main.tex"]
    run_cli("table", *entries, *flags)


@needs_latex
def test_tables_and_figure_compile_in_a_two_column_article(rendered, tmp_path):
    write_main_table(tmp_path)
    entries = []
    for index, settings in enumerate([{}, {"mirror": False}, {"width": 8}]):
        train_tiny_model("unet", rendered, tmp_path / f"run{index}", settings)
        entries.append(f"50% & #{index}={tmp_path / f'run{index}'}")
    flags = ["--ablation", "--label", "tab:ablation", "--columns", "psnr,shading,flops"]
    run_cli("table", *entries, *flags, "--out", tmp_path / "ablation.tex")
    flags = ["--data", rendered.path, *FAST_METRICS, "--zoom"]
    run_cli("figure", *entries, *flags, "--out", tmp_path / "figure.pdf")
    (tmp_path / "paper.tex").write_text(ARTICLE)

    for _ in range(2):  # The second pass resolves references.
        log = run_program(tmp_path, "pdflatex", "-halt-on-error", "paper")
    assert not re.search("Overfull|undefined|Float too large", log)
    text = run_program(tmp_path, "pdftotext", "-layout", "paper.pdf", "-")
    assert "See Tables 1 and 2." in text
    assert re.search(r"DRN \[1\] +17\.51.*25\.51.* 1\.23 +4\.00", text)
    assert re.search(r"Other \[2\] +- +- +25\.1 +- +0\.850", text)
    assert "50% & #2" in text
    assert text.count("quick preset") == 1
    assert "All runs: quick preset" in text

    fonts = run_program(tmp_path, "pdffonts", "figure.pdf")
    assert not re.search(r"Type 3| no +(yes|no) +(yes|no) ", fonts)
    run_program(tmp_path, "pdfimages", "-png", "figure.pdf", "embedded")
    # Matplotlib stores the bottom row first.
    embedded = {load_image(path)[::-1].tobytes() for path in tmp_path.glob("embedded*")}
    assert {case.truth.read().tobytes() for case in rendered.split(1).cases} <= embedded


def test_dir_lists_the_api():
    assert {"evaluate", "run", "table", "figure"} <= set(dir(relightbench))
    assert all(hasattr(relightbench, name) for name in dir(relightbench))
