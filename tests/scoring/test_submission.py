"""A submission's readme, and the number of submissions that are open at once."""

import json

import pytest

import relightbench
from tests.support import read_directory, run_cli_in_subprocess, write_zip


def validate(pair, path):
    return relightbench.validate(path, track=1, inputs=pair.truth)


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("runtime per image [s] : 0,017", 0.017),
        ("runtime per image [ms] : 17", 0.017),
        ("runtime per image [s] : 17 ms", 0.017),
        ("Run time (milliseconds): 17.5", 0.0175),
        ("runtime_ms: 1.7E+01", 0.017),
        ("runtime per image in \N{MICRO SIGN}s : 170", 0.00017),
        ("runtime per image [min] : 2", 120),
        ("runtime (GPU): 0.5 s/image", 0.5),
        ("runtime: 3\nruntime total [s]: 135", 3),
        ("runtime (millisec): 17", 0.017),
        ("runtime per image on an RTX 3090 [s] : 2", 2),
        ("runtime (nanoseconds): 17", None),
        ("runtime [img/s] : 60", None),
        ("runtime (frames per second) : 60", None),
        ("runtime for 45 images [s] : 9", None),
        ("runtime [fps] : 60", None),
        ("runtime (fps) : 60", None),
        ("runtime per image [s] : 60 fps", None),
        ("runtime per image [ticks] : 60", None),
        ("runtime per image [ms] : 1,250", None),
        ("runtime per batch [s] : 4", None),
        ("runtime per image [s] : 1e999", None),
    ],
)
def test_runtime_is_converted_to_seconds_or_omitted(pair, line, seconds):
    (pair.preds / "readme.txt").write_text(line, encoding="utf-8")
    result = validate(pair, pair.preds)
    assert result.runtime_seconds == seconds
    assert any("no run time" in note for note in result.notes) == (seconds is None)


@pytest.mark.parametrize(
    ("real_path", "other_path", "other_text"),
    [
        ("readme.txt", "code/README.txt", "usage: python test.py"),
        ("readme.txt", "code/README.txt", "runtime: 9"),
        ("results/readme.txt", "code/README.txt", "runtime: 9"),
        ("results/readme.txt", "README.txt", "usage: python test.py"),
    ],
)
def test_another_readme_does_not_hide_the_real_one(
    pair, tmp_path, real_path, other_path, other_text
):
    members = {f"results/{name}": data for name, data in read_directory(pair.preds).items()}
    members |= {real_path: "runtime per image [s] : 0.5", other_path: other_text}
    assert validate(pair, write_zip(tmp_path / "upload.zip", members)).runtime_seconds == 0.5


def test_archive_beside_the_images_is_named(pair):
    write_zip(pair.preds / "new.zip", read_directory(pair.preds))
    assert validate(pair, pair.preds).notes == ["not scored, as they match no item: new.zip"]


def test_more_zips_than_file_descriptors_are_scored(pair, tmp_path):
    members = read_directory(pair.preds)
    paths = [write_zip(tmp_path / f"team{index}.zip", members) for index in range(70)]
    process = run_cli_in_subprocess(
        *("evaluate", "--track", 1, "--truth", pair.truth, "--metrics", "psnr", "--format", "json"),
        *paths,
        setup_code="import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))",
    )
    assert process.returncode == 0, process.stderr
    assert len({record["scores"]["psnr"] for record in json.loads(process.stdout)}) == 1
