"""The report page, driven in Chromium."""

import io
import re
import shutil
import subprocess
import warnings
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest

import relightbench
from tests.support import (
    FAST_METRICS,
    add_noise,
    create_image,
    load_image,
    run_cli,
    save_image,
    write_noisy_submission,
)

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

TEAM_NAMES = [
    "team10",
    "team2",
    "<script>alert(1)<",
    "光照小队",
    "gnp.\u202eexe",
    "a_very_long_name_of_a_team_that_ends_in_a",
    "a_very_long_name_of_a_team_that_ends_in_b",
]
# In the gradient images, red identifies the source, and green and blue give the position.
WIDTH, HEIGHT = 1024, 768
RED_LEVELS = {"truth": 20, "first": 40, "second": 200, "small": 120}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
A4_VIEWPORT = {"width": 703, "height": 1032}  # within the page's margins


def create_gradient(source, width=WIDTH, height=HEIGHT):
    green, blue = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return np.dstack([np.full_like(green, RED_LEVELS[source]), green, blue]).round().astype("u1")


def write_page_without_plot_files(paths, report_path, **options):
    with mock.patch("relightbench.report.html.page.create_plots", return_value={}):
        relightbench.leaderboard(paths, report=report_path, **options)
    return report_path


@pytest.fixture(scope="module")
def teams_report(rendered, tmp_path_factory):
    directory = tmp_path_factory.mktemp("teams")
    for index, name in enumerate(TEAM_NAMES, 1):
        truth_directory = rendered.path / "track1/validation_gt"
        write_noisy_submission(directory / "uploads" / name, truth_directory, 3 * index)
    (directory / "uploads/broken.zip").write_bytes(b"PK")
    path = directory / "my #1.html"
    options = ["--track", 1, "--data", rendered.path, *FAST_METRICS, "--diagnostics"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        run_cli("report", directory / "uploads", *options, "--out", path)
    return path


@pytest.fixture(scope="module")
def gradient_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gradients")
    save_image(directory / "truth/a.png", create_gradient("truth"))
    save_image(directory / "uploads/first/a.png", create_gradient("first"))
    save_image(directory / "uploads/second/a.png", create_gradient("second"))
    save_image(directory / "uploads/small/a.png", create_gradient("small", WIDTH // 4, HEIGHT // 4))
    options = {"track": 1, "truth": directory / "truth", "metrics": "psnr", "resize": True}
    return write_page_without_plot_files(
        [directory / "uploads"], directory / "report.html", **options
    )


@pytest.fixture(scope="module")
def wide_report(tmp_path_factory):
    """A breakdown over 25 lights, and a track 2 table with confusion matrices."""
    directory = tmp_path_factory.mktemp("wide")
    rows = ["input,truth,light"]
    for index in range(25):
        image = create_image(index, 16, 16)
        save_image(directory / f"data/input/{index}.png", add_noise(image, sigma=40))
        save_image(directory / f"data/truth/{index}.png", image)
        rows.append(f"input/{index}.png,truth/{index}.png,dir_{index}")
        for sigma in range(1, 31):
            path = directory / f"uploads/team{sigma}/{index}.png"
            save_image(path, add_noise(image, sigma=sigma))
    (directory / "data/test.csv").write_text("\n".join(rows))
    options = {"benchmark": "pairs", "data": directory / "data", "metrics": "psnr"}
    for result in relightbench.evaluate(sorted((directory / "uploads").iterdir()), **options):
        result.save(directory / "results" / result.name)
    (directory / "labels.csv").write_text("name,direction,temperature\na,N,2500\nb,E,4500\n")
    (directory / "guess.csv").write_text("name,direction,temperature\na,N,2500\nb,W,4500\n")
    estimate = relightbench.evaluate(
        directory / "guess.csv", track=2, truth=directory / "labels.csv"
    )
    estimate.save(directory / "results/guess")
    return write_page_without_plot_files([directory / "results"], directory / "report.html")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser):
    """Opens a report. A script error, a dialog or a network request fails the test."""
    unexpected_events = []

    def record_request(request):
        if not request.url.startswith("file:"):
            unexpected_events.append(request)

    def open_path(path, expect_console_errors=False, **context_options):
        page = stack.enter_context(browser.new_context(**context_options)).new_page()
        for event in ("pageerror", "dialog", *(() if expect_console_errors else ("console",))):
            page.on(event, lambda event: unexpected_events.append(event))
        page.on("request", record_request)
        page.goto(path.as_uri())
        return page

    with ExitStack() as stack:
        yield open_path
    assert unexpected_events == []


def select_options(page, **labels):
    for name, label in labels.items():
        page.select_option(f"[name={name}]", label=label)


def capture_stage(page):
    page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    return load_image(io.BytesIO(page.locator(".stage").screenshot(scale="css"))).astype(int)


def read_point(stage, x, y=0.25):
    """Return the source shown at fractions (x, y) of the stage, and the position in its image."""
    red, green, blue = stage[round(y * stage.shape[0]), round(x * stage.shape[1])]
    (source,) = (name for name, level in RED_LEVELS.items() if abs(level - red) <= 2)
    return source, pytest.approx((green / 255, blue / 255), abs=0.01)


def locate_on_stage(page, x, y=0.25):
    page.locator(".stage").scroll_into_view_if_needed()
    box = page.locator(".stage").bounding_box()
    return {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}


def drag_mouse(page, start, end):
    page.mouse.move(**start)
    page.mouse.down()
    page.mouse.move(**end, steps=3)
    page.mouse.up()


def drag_finger(page, start, end):
    session = page.context.new_cdp_session(page)
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [start]})
    for fraction in np.linspace(0.2, 1, 5):
        point = {axis: start[axis] + fraction * (end[axis] - start[axis]) for axis in "xy"}
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": [point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_zooming_keeps_the_centre_and_both_entries_and_dragging_pans(open_page, gradient_report):
    page = open_page(gradient_report)
    select_options(page, left="first", right="second")
    stage = capture_stage(page)
    assert read_point(stage, 0.25) == ("first", (0.25, 0.25))
    assert read_point(stage, 0.75) == ("second", (0.75, 0.25))

    select_options(page, zoom="2 times")
    stage = capture_stage(page)
    span = stage.shape[1] / (2 * WIDTH)  # The visible fraction of the image.
    assert read_point(stage, 0.25) == ("first", (0.5 - span / 4, 0.5 - span / 4))
    assert read_point(stage, 0.75) == ("second", (0.5 + span / 4, 0.5 - span / 4))

    drag_mouse(page, locate_on_stage(page, 0.9), locate_on_stage(page, 0.1))
    select_options(page, zoom="4 times")
    stage = capture_stage(page)
    centre = 0.5 + 0.8 * span
    assert read_point(stage, 0.25) == ("first", (centre - span / 8, 0.5 - span / 8))
    assert read_point(stage, 0.75) == ("second", (centre + span / 8, 0.5 - span / 8))


@pytest.mark.parametrize("zoom", ["Fit", "4 times"])
def test_finger_drags_the_divider(open_page, gradient_report, zoom):
    page = open_page(gradient_report, **PHONE)
    select_options(page, left="first", right="second", zoom=zoom)
    drag_finger(page, locate_on_stage(page, 0.53), locate_on_stage(page, 0.2))
    stage = capture_stage(page)
    assert read_point(stage, 0.17)[0] == "first"
    assert read_point(stage, 0.23)[0] == "second"


def test_slider_thumb_is_above_the_divider(open_page, gradient_report):
    page = open_page(gradient_report)
    select_options(page, left="first", right="second", zoom="2 times")
    for fraction in (0.05, 0.9):
        x = locate_on_stage(page, fraction)["x"]
        slider = page.locator("[name=divider]").bounding_box()
        page.mouse.click(x, slider["y"] + slider["height"] / 2)
        divider = page.locator(".divider").bounding_box()
        assert divider["x"] + divider["width"] / 2 == pytest.approx(x, abs=1.5)
        stage = capture_stage(page)
        assert read_point(stage, fraction - 0.01)[0] == "first"
        assert read_point(stage, fraction + 0.01)[0] == "second"


def test_real_pixels_are_those_of_the_truth_beside_a_resized_entry(open_page, gradient_report):
    page = open_page(gradient_report)
    select_options(page, left="first", right="small", zoom="Real pixels")
    stage = capture_stage(page)
    span = stage.shape[1] / WIDTH
    assert read_point(stage, 0.1) == ("first", (0.5 - 0.4 * span, 0.5 - span / 4))
    assert read_point(stage, 0.9) == ("small", (0.5 + 0.4 * span, 0.5 - span / 4))


def test_error_view_shows_three_times_the_difference(open_page, gradient_report):
    page = open_page(gradient_report)
    select_options(page, left="first")
    page.get_by_role("button", name="Left's error").click()
    expected = (3 * (RED_LEVELS["first"] - RED_LEVELS["truth"]), 0, 0)
    assert np.abs(capture_stage(page)[2:-2, 2:-2] - expected).max() <= 3


def test_images_match_the_controls_after_back(open_page, teams_report):
    figure_directory = teams_report.parent / "my #1-figures"

    def assert_images_match_controls():
        case = page.input_value("[name=case]")
        for side in ("left", "right"):
            file_name = page.get_attribute(f"img[alt={side}]", "src").rpartition("/")[2]
            upload = teams_report.parent / "uploads" / page.input_value(f"[name={side}]")
            shown = load_image(figure_directory / "images" / file_name)
            assert np.array_equal(shown, load_image(upload / f"{case}.png"))

    page = open_page(teams_report)
    select_options(page, case="Image014", left=TEAM_NAMES[2], right=TEAM_NAMES[3])
    assert_images_match_controls()
    page.goto((figure_directory / "table1-methods.txt").as_uri())
    page.go_back()
    page.wait_for_timeout(200)
    assert_images_match_controls()
    assert "u202e" not in ascii(teams_report.read_text())


def test_worst_button_shows_the_lowest_score(open_page, teams_report):
    page = open_page(teams_report)
    captions = []
    for index in range(page.locator("[name=case] option").count()):
        page.select_option("[name=case]", index=index)
        captions.append(page.inner_text(".captions span"))
    assert len(set(captions)) == 3
    for label, expected in zip(["worst", "median", "best"], sorted(captions), strict=True):
        page.get_by_role("button", name=label).click()
        assert page.inner_text(".captions span") == expected


def test_page_without_its_images_names_the_directory(open_page, gradient_report, tmp_path):
    assert not open_page(gradient_report).is_visible(".missing-images")
    shutil.copy(gradient_report, tmp_path)
    page = open_page(tmp_path / gradient_report.name, expect_console_errors=True)
    assert "report-figures" in page.wait_for_selector(".missing-images").inner_text()
    page.wait_for_function("() => [...document.images].every(image => image.hidden)")


def test_every_numeric_column_sorts_in_the_direction_that_it_shows(open_page, teams_report):
    page = open_page(teams_report)
    sorted_columns = page.evaluate(
        """[...document.querySelectorAll("th.number")].flatMap(heading => [1, 2].map(() => {
            heading.click();
            const rows = [...heading.closest("table").tBodies[0].rows];
            const texts = rows.map(row => row.cells[heading.cellIndex].textContent);
            return [heading.dataset.heading, heading.ariaSort, texts];
        }))"""
    )
    assert {"Rank", "PSNR", "95% interval"} <= {heading for heading, _, _ in sorted_columns}
    for heading, direction, texts in sorted_columns:
        rows = [list(map(float, re.findall(r"-?\d[\d.]*", text))) for text in texts]
        # A range of ranks sorts by its middle, and any other cell by its first number.
        values = [np.mean(row) if heading == "Possible ranks" else row[0] for row in rows if row]
        assert values == sorted(values, reverse=direction == "descending"), heading


def test_first_click_sorts_best_first_and_names_sort_naturally(open_page, teams_report):
    table = open_page(teams_report).locator("table").first
    names = table.locator("td.name")
    for heading in ("PSNR", "95% interval"):
        table.get_by_text(heading).click()
        assert names.first.inner_text() == "team10"
        assert table.locator("th[aria-sort]").get_attribute("aria-sort") == "descending"
    table.get_by_text("Entry").click()
    teams = [name for name in names.all_inner_texts() if name.startswith("team")]
    assert teams == ["team2", "team10"]
    assert table.locator("tr.reference").count() == 1


def test_phone_shows_a_score_and_that_the_table_scrolls(open_page, teams_report):
    page = open_page(teams_report, **PHONE)
    score = page.locator("td.best").first.bounding_box()
    assert score["x"] + score["width"] <= 390
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator(".scroll-hint").first.wait_for()
    page.locator(".scroller").first.evaluate("scroller => scroller.scrollLeft = 999")
    assert page.locator("td.name").first.bounding_box()["x"] >= 0
    assert not open_page(teams_report).locator(".scroll-hint").first.is_visible()


def test_dark_scheme_applies_on_screen_but_not_in_print(open_page, teams_report):
    def measure_brightness():
        return np.median(load_image(io.BytesIO(page.screenshot())))

    page = open_page(teams_report, color_scheme="dark")
    assert measure_brightness() < 50
    page.emulate_media(media="print")
    assert measure_brightness() > 240


@pytest.mark.parametrize("report_fixture", ["teams_report", "wide_report"])
def test_nothing_exceeds_the_width_of_a4(open_page, request, report_fixture):
    page = open_page(request.getfixturevalue(report_fixture), viewport=A4_VIEWPORT)
    page.emulate_media(media="print")
    right_edges = page.evaluate(
        "[...document.querySelectorAll('body *')].map(each => each.getBoundingClientRect().right)"
    )
    assert max(right_edges) <= A4_VIEWPORT["width"]


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler")
def test_print_has_closed_sections_and_each_plot_on_one_sheet(open_page, wide_report, tmp_path):
    open_page(wide_report).pdf(path=tmp_path / "report.pdf", format="A4")
    command = ["pdftotext", "-layout", tmp_path / "report.pdf", "-"]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert set(re.findall(r"dir_(\d+)", text)) == set(map(str, range(25)))
    assert "Each row is a true direction" in text
    # A plot that was split would repeat its title.
    assert text.count("PSNR with its 95% interval") == 1
