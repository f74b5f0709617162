"""Outdoor props. Each function yields the parts of one, about one unit wide, at the origin."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from relightbench.synthetic.meshes import (
    Mesh,
    create_box,
    create_cylinder,
    create_leaves,
    create_rock,
    revolve_profile,
)

PropFactory = Callable[[Generator], Iterator[Mesh]]


def create_crates(generator: Generator) -> Iterator[Mesh]:
    base = 0.0
    sides = generator.uniform(0.6, 1.6, 3)
    for _ in range(generator.integers(1, 4)):
        yield create_box(*sides).rotate(generator.uniform(0, 40)).translate(0, 0, base)
        base += sides[2]
        sides = sides * generator.uniform(0.4, 0.7)


def create_column(generator: Generator) -> Iterator[Mesh]:
    """Yield a solid of revolution, such as a column, a lantern or a vase."""
    heights = np.sort(generator.uniform(0, generator.uniform(1, 2.2), 7))
    radii = generator.uniform(0.1, 0.5, 7)
    side_count = int(generator.choice([4, 6, 14]))
    yield revolve_profile([radii[0], *radii, 0], [0, *heights, heights[-1]], side_count)


def create_barrels(generator: Generator) -> Iterator[Mesh]:
    radius = generator.uniform(0.2, 0.4)
    height = generator.uniform(0.6, 1.1)
    barrel = create_cylinder(radius, 0.95 * height)
    for x, y, z in np.ndindex(*generator.integers(1, [4, 3, 3])):
        yield barrel.translate((2.1 * x - 2) * radius, 2.1 * y * radius, z * height)


def create_boulders(generator: Generator) -> Iterator[Mesh]:
    for radius in generator.uniform(0.3, 0.9, generator.integers(1, 6)):
        yield create_rock(generator, radius).translate(*generator.normal(0, 0.6, 2))


def create_fence(generator: Generator) -> Iterator[Mesh]:
    """Yield a fence, or a bridge with two railings and a deck."""
    half_length = generator.uniform(1, 2.4)
    height = generator.uniform(0.7, 1.3)
    is_bridge = generator.random() < 0.5
    for y in (-0.5, 0.5) if is_bridge else (0,):
        for x in np.linspace(-half_length, half_length, generator.integers(3, 9)):
            yield create_box(0.1, 0.1, height).rotate(generator.normal(0, 5), 1).translate(x, y)
        for fraction in (0.5, 0.85):
            yield create_box(2 * half_length, 0.06, 0.1).translate(0, y, height * fraction)
    if is_bridge:
        plank = create_box(2 * half_length, 0.17, 0.06)
        for y in np.linspace(-0.4, 0.4, 5):
            yield plank.rotate(generator.normal(0, 2), 1).translate(0, y, 0.3 * height)


def create_logs(generator: Generator) -> Iterator[Mesh]:
    for level in range(generator.integers(3, 9)):
        radius = generator.uniform(0.06, 0.2)
        length = generator.uniform(1.5, 3.5)
        log = create_cylinder(radius, length).translate(0, 0, -length / 2)
        log = log.rotate(generator.normal(90, 6), 1).rotate(generator.normal(0, 15))
        yield log.translate(0, generator.normal(0, 0.5), 0.1 + 0.08 * level)


def create_frame(generator: Generator) -> Iterator[Mesh]:
    """Yield a slab on four legs, such as an arch, a table or a gantry."""
    width, depth, height = generator.uniform([1, 0.3, 0.7], [2.2, 1.4, 1.8])
    thickness = generator.uniform(0.08, 0.35)
    leg = create_box(thickness, thickness, height)
    for x, y in np.ndindex(2, 2):
        yield leg.translate((x - 0.5) * width, (y - 0.5) * depth)
    yield create_box(width + 0.4, depth + 0.4, thickness * 0.7).translate(0, 0, height)


def create_wall(generator: Generator) -> Iterator[Mesh]:
    for x, z in np.ndindex(*generator.integers([3, 2], [7, 5])):
        stone = create_box(0.42, generator.uniform(0.3, 0.5), 0.26).rotate(generator.normal(0, 5))
        yield stone.translate(0.44 * x + 0.2 * (z % 2) - 1, 0, 0.27 * z)


def create_hut(generator: Generator) -> Iterator[Mesh]:
    width, depth, height = generator.uniform([1, 1, 0.6], [2.2, 1.8, 1.4])
    yield create_box(width, depth, height)
    roof = revolve_profile([0, 0.9, generator.uniform(0, 0.3), 0], [0, 0, 1, 1], 4)
    yield roof.scale([width, depth, generator.uniform(0.2, 0.9)]).translate(0, 0, height)


def create_plant(generator: Generator) -> Iterator[Mesh]:
    """Yield a bush or a tree."""
    trunk_height = generator.uniform(0.8, 2)
    if generator.random() >= 0.4:
        trunk_height = 0
    yield create_cylinder(0.08, trunk_height + 0.3)
    spread = generator.uniform(0.2, 0.45, 3)
    centers = generator.normal([0, 0, trunk_height + 0.4], spread, (260, 3))
    yield create_leaves(generator, centers, generator.uniform(0.04, 0.1))


BUILT_PROPS: tuple[PropFactory, ...] = (
    create_crates, create_column, create_barrels, create_fence, create_frame, create_hut,
)  # fmt: skip
NATURAL_PROPS: tuple[PropFactory, ...] = (
    create_boulders, create_plant, create_logs, create_wall, create_fence,
)  # fmt: skip
