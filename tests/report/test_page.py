"""The report's files, viewer data and plots, without a browser."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import relightbench
from relightbench.data.cases import Picture
from relightbench.report.html import viewer
from relightbench.report.html.image_store import ImageStore
from relightbench.report.html.layout import layout_interval_plot
from relightbench.report.html.page import write_report
from relightbench.report.plotting.plots import create_interval_plot
from tests.support import add_noise, create_image, load_image, read_directory, save_image


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("relightbench.report.html.page.create_plots", lambda table: {})


def build_board(directory, sigmas_by_entry, **options):
    """Rank entries whose case number n has noise of standard deviation `sigmas[n]`."""
    for name, sigmas in sigmas_by_entry.items():
        for index, sigma in enumerate(sigmas):
            image = create_image(index, 16, 16)
            save_image(directory / f"truth/{index}.png", image)
            save_image(directory / f"inputs/{index}.png", add_noise(image, 1, 20))
            save_image(directory / f"uploads/{name}/{index}.png", add_noise(image, 0, sigma))
    paths = {"truth": directory / "truth", "inputs": directory / "inputs"}
    return relightbench.leaderboard(
        [directory / "uploads"], track=1, metrics="psnr", **paths, **options
    )


def read_viewer_data(report_path):
    return json.loads(re.search(r'application/json">(.*?)</script>', report_path.read_text())[1])


def test_report_writes_plots_and_methods_beside_the_page(tmp_path):
    build_board(tmp_path, {"a": [2, 3, 4]}, report=tmp_path / "my #1.html")
    expected = {"table1-intervals.pdf", "table1-ranks.png", "table1-methods.txt"}
    assert expected <= set(read_directory(tmp_path / "my #1-figures"))


@pytest.mark.parametrize("max_image_count", [6, 60])
def test_subset_keeps_each_entrys_true_quantiles(tmp_path, monkeypatch, no_plots, max_image_count):
    monkeypatch.setattr(viewer, "MAX_IMAGE_COUNT", max_image_count)
    rng = np.random.default_rng(0)
    sigmas = {name: rng.permutation(21) + 1 for name in "ab"}
    board = build_board(tmp_path, sigmas, report=tmp_path / "report.html")
    data = read_viewer_data(tmp_path / "report.html")
    assert len(data["cases"]) < 21
    for entry, source in zip(board.tables[0].entries, data["sources"], strict=False):
        worst, *_, best = items = sorted(entry.result.items, key=lambda item: item["psnr"])
        for label, item in {"worst": worst, "median": items[10], "best": best}.items():
            index = source["quantiles"][label]
            assert data["cases"][index]["name"] == item["name"]
            assert float(source["scores"][index]) == pytest.approx(item["psnr"], abs=1e-4)
            assert source["files"][index]
            assert data["sources"][-1]["files"][index]


def test_viewer_shows_infinite_psnr_as_inf(tmp_path, no_plots):
    build_board(tmp_path, {"a": [0, 5]}, report=tmp_path / "report.html")
    assert read_viewer_data(tmp_path / "report.html")["sources"][0]["scores"][0] == "inf"


def test_rejected_report_leaves_no_images(tmp_path, no_plots):
    save_image(tmp_path / "out/report.html", create_image(0), format="PNG")
    before = read_directory(tmp_path / "out")
    with pytest.raises(relightbench.RelightbenchError, match=r"report\.html"):
        build_board(tmp_path, {"a": [2, 3]}, report=tmp_path / "out/report.html")
    assert read_directory(tmp_path / "out") == before
    assert not (tmp_path / "out/report-figures").exists()


def create_png_info(chunk_type, data):
    info = PngImagePlugin.PngInfo()
    info.add(chunk_type, data)
    return info


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"dpi": (72, 72)}),
        ("RGB", {"transparency": (0, 0, 0)}),
        ("RGB", {"pnginfo": create_png_info(b"gAMA", (10_000).to_bytes(4))}),
        ("RGB", {"pnginfo": create_png_info(b"tEXt", b"relightbench\0synthetic")}),
        ("RGB", {"format": "JPEG"}),
        ("RGBA", {}),
        ("P", {}),
    ],
)
def test_stored_image_has_the_scored_pixels_and_no_metadata(tmp_path, mode, options):
    Image.fromarray(create_image(0)).convert(mode).save(tmp_path / "a.png", **options)
    picture = Picture.at(tmp_path / "a.png")
    store = ImageStore(tmp_path / "images")
    path = store.directory / store.add(picture, (48, 48), allow_private=False)
    assert np.array_equal(load_image(path), picture.read())
    with Image.open(path) as image:
        assert (image.format, image.mode, image.info) == ("PNG", "RGB", {})


@pytest.mark.parametrize("mark", [b"private", b"synthetic private"])
def test_store_rejects_an_image_marked_private(tmp_path, mark):
    info = create_png_info(b"tEXt", b"relightbench\0" + mark)
    picture = Picture.at(save_image(tmp_path / "a.png", create_image(0), pnginfo=info))
    assert ImageStore(tmp_path / "images").add(picture, None, allow_private=False) == ""
    assert not (tmp_path / "images").exists()


def test_interval_figure_labels_entries_by_rank(tmp_path):
    (table,) = build_board(tmp_path, {"a": [2, 3], "b": [40, 50], "c": [60, 70]}).tables
    labels = [label.get_text() for label in create_interval_plot(table).axes[0].get_yticklabels()]
    assert labels == ["1. a", "copy (reference)", "2. b", "3. c"]


@pytest.mark.parametrize(
    ("interval", "expected_ticks"),
    [
        ((-0.0004, 0.3), ["-0.1", "0.0", "0.1", "0.2", "0.3"]),
        ((0.60001, 0.60029), ["0.6000", "0.6001", "0.6002", "0.6003"]),
        ((-18, 18), ["-20", "-10", "0", "10", "20"]),
    ],
)
def test_page_ticks_are_round_distinct_and_never_minus_zero(tmp_path, interval, expected_ticks):
    (table,) = build_board(tmp_path, {"a": [2, 3]}).tables
    for entry in table.entries:
        entry.result.scores["psnr"] = sum(interval) / 2
        entry.intervals["psnr"] = interval
    assert [label for _, label in layout_interval_plot(table, "psnr")["ticks"]] == expected_ticks


def test_table_with_only_a_set_level_metric_has_a_viewer_without_scores(tmp_path, no_plots):
    board = build_board(tmp_path, {"a": [2, 3]})
    (table,) = board.tables
    table.columns["psnr"] = replace(table.columns["psnr"], is_mean=False)
    write_report(board, tmp_path / "report.html")
    source = read_viewer_data(tmp_path / "report.html")["sources"][0]
    assert source["scores"] is None
    assert source["quantiles"] == {}
    assert all(source["files"])
