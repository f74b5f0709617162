"""Household objects. Each function returns a mesh about one unit wide, standing on the origin."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from relightbench.synthetic.materials import Material, create_noise
from relightbench.synthetic.meshes import (
    Mesh,
    create_box,
    create_grid_mesh,
    create_leaves,
    create_sphere,
    merge_meshes,
    revolve_profile,
)
from relightbench.synthetic.props import create_frame
from relightbench.synthetic.rooms.textures import create_object_material

_SPHERE = create_sphere(8, 11)


def _create_carton(generator: Generator) -> Mesh:
    return create_box(*generator.uniform([0.4, 0.15, 0.2], [1.1, 0.9, 1.2]))


def _create_books(generator: Generator) -> Mesh:
    """Return a stack of slabs, or a row of them."""
    count = generator.integers(2, 7)
    thickness = generator.uniform(0.05, 0.18)
    is_row = generator.random() < 0.5
    books = []
    for index, (width, height) in enumerate(generator.uniform([0.5, 0.65], [0.7, 1], (count, 2))):
        if is_row:
            books.append(
                create_box(0.85 * thickness, width, height).translate(index * thickness, 0)
            )
        else:
            book = create_box(height, width, 0.85 * thickness).rotate(generator.normal(0, 15))
            books.append(book.translate(0, 0, index * thickness))
    return merge_meshes(books)


def _create_leaning_panel(generator: Generator) -> Mesh:
    panel = create_box(generator.uniform(0.5, 1.3), 0.05, generator.uniform(0.7, 1.4))
    return panel.rotate(-generator.uniform(0, 70), 0)


def _create_open_box(generator: Generator) -> Mesh:
    box = revolve_profile([0, 0.6, 0.7, 0.66, 0.56, 0], [0, 0, 1, 1, 0.1, 0.1], 4)
    return box.scale(generator.uniform([0.7, 0.5, 0.3], [1.3, 1, 0.9]))


def _create_vessel(generator: Generator) -> Mesh:
    """Return a bottle, a jar or a vase."""
    radii = np.clip(np.cumsum(generator.normal(0, 0.07, 4)) + generator.uniform(0.15, 0.4), 0.05, 1)
    heights = np.array([0, *np.sort(generator.random(2)), 1]) * generator.uniform(0.5, 1.3)
    return revolve_profile([*radii, 0.9 * radii[-1], 0], [*heights, *heights[[-1, -1]]], 10)


def _create_bowl(generator: Generator) -> Mesh:
    bowl = revolve_profile([0.25, 0.45, 0.55, 0.5, 0.35, 0], [0, 0.4, 1, 1, 0.3, 0.1], 12)
    return bowl.scale([1, 1, generator.uniform(0.1, 0.8)])


def create_cushion(generator: Generator) -> Mesh:
    """Return a rounded box with dents, such as a cushion, a bag or a bundle of clothes."""
    points = np.sign(_SPHERE.points) * np.abs(_SPHERE.points.round(9)) ** generator.uniform(0.4, 1)
    dents = np.sin(points @ generator.normal(0, 2.5, (3, 4)) + generator.uniform(0, 6, 4)).sum(1)
    points = points * (1 + generator.uniform(0, 0.09) * dents[:, None])
    half_sizes = generator.uniform([0.4, 0.2, 0.15], [0.65, 0.55, 0.6])
    mesh = Mesh(points * half_sizes, _SPHERE.faces, is_solid=True).rotate(
        generator.normal(0, 15), 0
    )
    return mesh.translate(0, 0, 0.85 * half_sizes[2])


def create_cloth(generator: Generator) -> Mesh:
    """Return a crumpled sheet."""
    x, y = np.meshgrid(np.linspace(-0.7, 0.7, 11), np.linspace(-0.7, 0.7, 11))
    folds = create_noise(generator, 16, 4, 0.7)[:11, :11]
    heights = (generator.uniform(0.1, 0.4) + generator.uniform(0.03, 0.1) * folds).clip(0.02)
    heights *= (1 - (x / 0.7) ** 4) * (1 - (y / 0.7) ** 4)
    return create_grid_mesh(np.dstack([x + 0.04 * folds.T, y + 0.04 * folds, heights + 0.01]))


def create_curtain(generator: Generator) -> Mesh:
    """Return a hanging sheet with vertical folds."""
    x, z = np.meshgrid(np.linspace(-0.5, 0.5, 20), np.linspace(0, 1, 4))
    folds = generator.normal(0, 0.025, 20) + generator.normal(0, 0.01, x.shape)
    return create_grid_mesh(np.dstack([x + generator.normal(0, 0.03, (4, 1)), folds, z]))


def _create_rods(generator: Generator) -> Mesh:
    """Return thin bars, such as cables, handles or a stand."""
    rods = []
    for _ in range(generator.integers(1, 6)):
        thickness = generator.uniform(0.015, 0.06)
        rod = create_box(thickness, thickness, generator.uniform(0.6, 1.8))
        rod = rod.rotate(generator.normal(0, 40), 1).rotate(generator.uniform(0, 360))
        rods.append(rod.translate(*generator.normal(0, 0.2, 2)))
    return merge_meshes(rods)


def _create_leaves(generator: Generator) -> Mesh:
    return create_leaves(generator, generator.normal([0, 0, 0.5], 0.22, (40, 3)), 0.1)


def _create_stool(generator: Generator) -> Mesh:
    return merge_meshes(create_frame(generator)).scale(0.5)


class _ObjectType(NamedTuple):
    create_mesh: Callable[[Generator], Mesh]
    frequency: float
    is_smooth: bool = False
    is_fabric: bool = False


_OBJECT_TYPES = (
    _ObjectType(_create_carton, 0.22),
    _ObjectType(_create_books, 0.1),
    _ObjectType(_create_leaning_panel, 0.08),
    _ObjectType(_create_open_box, 0.07),
    _ObjectType(_create_vessel, 0.16, is_smooth=True),
    _ObjectType(_create_bowl, 0.05, is_smooth=True),
    _ObjectType(create_cushion, 0.13, is_smooth=True, is_fabric=True),
    _ObjectType(create_cloth, 0.06, is_smooth=True, is_fabric=True),
    _ObjectType(_create_rods, 0.07),
    _ObjectType(_create_leaves, 0.02),
    _ObjectType(_create_stool, 0.04),
)


def create_objects(generator: Generator, sizes: list[float]) -> Iterator[tuple[Mesh, Material]]:
    """Yield an object for each of `sizes`, drawn from a random mixture of the object types."""
    mixture = generator.dirichlet([6 * object_type.frequency for object_type in _OBJECT_TYPES])
    for size in sizes:
        create_mesh, _, is_smooth, is_fabric = _OBJECT_TYPES[
            generator.choice(len(mixture), p=mixture)
        ]
        mesh = create_mesh(generator).scale(size).rotate(generator.normal(0, 30))
        yield mesh, create_object_material(generator, size, is_smooth, is_fabric)
