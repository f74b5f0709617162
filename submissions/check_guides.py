"""Measure whether a track 3 run follows the light direction of its guide.

Usage: python submissions/check_guides.py DATA RUN...

Each validation case is predicted twice, with guides from one training scene at the target's
temperature: one lit from the target's direction, and one from the opposite direction.
"""

import sys
import tempfile
from pathlib import Path

import relightbench

_ANGLE_OFFSETS = (0, 180)


def write_guides(root, angle_offset, directory):
    """Write a guide for each case, lit from the target's angle plus `angle_offset` degrees."""
    scenes = list(root.scenes(3).values())
    directory.mkdir()
    for index, case in enumerate(root.split(3).cases):
        light = relightbench.Light((case.light.angle + angle_offset) % 360, case.light.kelvin)
        content = scenes[index % len(scenes)][light].file.read()
        (directory / f"{case.name}.png").write_bytes(content)


def main(data_directory, *run_directories):
    root = relightbench.DataRoot(data_directory)
    inputs = [case.input.file.root / case.input.file.path for case in root.split(3).cases]
    with tempfile.TemporaryDirectory() as temporary_directory:
        guides = [Path(temporary_directory, f"guides-{offset}") for offset in _ANGLE_OFFSETS]
        for offset, directory in zip(_ANGLE_OFFSETS, guides, strict=True):
            write_guides(root, offset, directory)
        for index, run_directory in enumerate(run_directories):
            outputs = [guide.with_name(f"run-{index}-{guide.name}") for guide in guides]
            for guide, output in zip(guides, outputs, strict=True):
                relightbench.predict(run_directory, inputs, output, guide=guide)
            comparison = relightbench.compare(*outputs, track=3, data=data_directory, cache=False)
            for metric in ("mps", "psnr"):
                difference = comparison.differences[metric]
                low, high = difference.interval
                print(
                    f"{run_directory}: the opposite guide costs {difference.mean:z.4f} "
                    f"{metric.upper()} ({low:z.4f} to {high:z.4f})"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
