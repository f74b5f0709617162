"""Triangle meshes of simple solids. East is +x, north is +y and up is +z."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Mesh:
    """An immutable triangle mesh. Each transformation returns a new one."""

    points: Array  # N x 3 coordinates
    faces: Array  # M x 3 indices into `points`
    # Whether it encloses a volume, with faces that are counterclockwise from outside.
    is_solid: bool = False

    def scale(self, factors: ArrayLike) -> "Mesh":
        """Scale about the origin by one factor, or by one for each axis."""
        return Mesh(self.points * factors, self.faces, self.is_solid)

    def translate(self, x: float, y: float, z: float = 0) -> "Mesh":
        return Mesh(self.points + np.array([x, y, z]), self.faces, self.is_solid)

    def rotate(self, degrees: float, axis: int = 2) -> "Mesh":
        """Rotate counterclockwise about the x (0), y (1) or z (2) `axis`."""
        cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        first, second = (axis + 1) % 3, (axis + 2) % 3
        matrix = np.eye(3)
        matrix[first, first] = matrix[second, second] = cosine
        matrix[first, second] = sine
        matrix[second, first] = -sine
        return Mesh(self.points @ matrix, self.faces, self.is_solid)


def merge_meshes(meshes: Iterable[Mesh]) -> Mesh:
    """Concatenate one or more `meshes`."""
    parts = list(meshes)
    offsets = np.cumsum([0, *(len(part.points) for part in parts)])
    faces = [part.faces + offset for part, offset in zip(parts, offsets, strict=False)]
    points = np.concatenate([part.points for part in parts])
    return Mesh(points, np.concatenate(faces), all(part.is_solid for part in parts))


@cache
def _get_grid_faces(row_count: int, column_count: int) -> Array:
    indices = np.arange(row_count * column_count).reshape(row_count, column_count)
    offsets = np.array([[0, 1, column_count + 1], [0, column_count + 1, column_count]])
    faces: Array = indices[:-1, :-1].reshape(-1, 1, 1) + offsets
    return faces.reshape(-1, 3)


def create_grid_mesh(points: Array, is_solid: bool = False) -> Mesh:
    """Triangulate a rows x columns x 3 grid of `points`."""
    return Mesh(points.reshape(-1, 3), _get_grid_faces(*points.shape[:2]), is_solid)


def revolve_profile(radii: ArrayLike, heights: ArrayLike, side_count: int = 14) -> Mesh:
    """Revolve the polyline with the given `radii` and `heights` about the z axis."""
    angles = (np.arange(side_count + 1) + 0.5) * 2 * math.pi / side_count
    x = np.outer(np.asarray(radii), np.cos(angles))
    y = np.outer(np.asarray(radii), np.sin(angles))
    z = np.outer(np.asarray(heights), np.ones(side_count + 1))
    return create_grid_mesh(np.dstack([x, y, z]), is_solid=True)


_UNIT_CUBE = revolve_profile([0, 0.5**0.5, 0.5**0.5, 0], [0, 0, 1, 1], 4)


def create_box(width: float, depth: float, height: float) -> Mesh:
    """Return a box with the center of its base at the origin."""
    return _UNIT_CUBE.scale([width, depth, height])


def create_cylinder(radius: float, height: float) -> Mesh:
    """Return a closed cylinder with the center of its base at the origin."""
    return revolve_profile([0, radius, radius, 0], [0, 0, height, height])


def create_sphere(ring_count: int, side_count: int) -> Mesh:
    """Return a unit sphere about the origin. `ring_count` includes the two poles."""
    latitudes = np.linspace(0, math.pi, ring_count)
    return revolve_profile(np.sin(latitudes), -np.cos(latitudes), side_count)


def create_rock(generator: Generator, radius: float) -> Mesh:
    """Return a sphere of about `radius` that is clipped by random planes."""
    sphere = create_sphere(8, 11)
    normals = generator.normal(size=(3, 14))
    planes = normals / np.linalg.norm(normals, axis=0) / generator.uniform(0.6, 1, 14)
    points = sphere.points / np.maximum((sphere.points @ planes).max(axis=1, keepdims=True), 0.85)
    points = points * radius * generator.uniform(0.7, 1.3, 3)
    return Mesh(points, sphere.faces, is_solid=True).translate(0, 0, 0.5 * radius)


def create_leaves(generator: Generator, centers: Array, size: float) -> Mesh:
    """Return a randomly oriented triangle of about `size` at each of N x 3 `centers`."""
    points = centers[:, None] + generator.normal(0, size, (len(centers), 3, 3))
    return Mesh(points.reshape(-1, 3), np.arange(3 * len(centers)).reshape(-1, 3))
