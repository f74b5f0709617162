"""The layout of an outdoor scene: terrain, props, the camera and the ring of lights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from relightbench.synthetic import materials, props
from relightbench.synthetic.materials import Material, create_noise
from relightbench.synthetic.meshes import (
    Array,
    Mesh,
    create_box,
    create_grid_mesh,
    create_leaves,
    create_rock,
    merge_meshes,
)

_CELL_COUNT = 64
# The x and y coordinates of the terrain grid, which is finest at the origin.
_GRID_COORDINATES = np.sinh(np.linspace(-2.3, 2.3, _CELL_COUNT)) * 5


@dataclass(frozen=True)
class SceneLayout:
    """The geometry of one scene, with its main prop at the origin."""

    parts: list[tuple[Mesh, Material]]
    camera_position: tuple[float, float, float]
    camera_target: tuple[float, float, float]
    field_of_view: float  # in degrees
    ring_radius: float
    ring_height: float
    light_range: float  # the distance at which the light falls to zero

    def get_light_position(self, degrees: float) -> list[float]:
        """Return the point on the ring at `degrees` clockwise from north."""
        angle = math.radians(degrees)
        x, y = self.ring_radius * math.sin(angle), self.ring_radius * math.cos(angle)
        return [x, y, self.ring_height]


def _create_terrain(generator: Generator, is_built: bool, ring_radius: float) -> Array:
    """Return heights on the grid: level if `is_built`, optionally with a cliff and with hills."""
    x, y = np.meshgrid(_GRID_COORDINATES, _GRID_COORDINATES)
    distance = np.hypot(x, y)
    noise = create_noise(generator, _CELL_COUNT, 4, 0.55)
    heights = noise * generator.uniform(0.02, 0.1) * np.minimum(1 + distance, 5)
    if is_built:
        heights[:] = 0
    heights -= heights[_CELL_COUNT // 2, _CELL_COUNT // 2]
    edge_noise = create_noise(generator, _CELL_COUNT, 8, 0.8) * (0.02 if is_built else 0.35)
    if generator.random() < 0.3:
        is_in_front = generator.random() < 0.6
        bearing = generator.normal(math.pi, 0.6) if is_in_front else generator.uniform(0, 7)
        offset = x * math.sin(bearing) + y * math.cos(bearing) - generator.uniform(0.6, 2.5)
        slope = generator.uniform(1.5, 5)
        heights -= np.clip((offset + edge_noise) * slope, 0, generator.uniform(0.4, 6))
    if not is_built and generator.random() < 0.35:
        offset = distance - ring_radius * generator.uniform(1.5, 3.5) - 2 + 2 * edge_noise
        hills = np.clip(offset * generator.uniform(0.5, 3), 0, generator.uniform(2, 14))
        heights += np.where(y > -2, hills, 0)
    return np.asarray(heights)


def _get_height(heights: Array, x: Array | float, y: Array | float) -> Array:
    """Return the terrain height at the grid point nearest to `x`, `y`."""
    boundaries = _GRID_COORDINATES[1:] + _GRID_COORDINATES[:-1]
    row, column = np.searchsorted(boundaries, 2 * y), np.searchsorted(boundaries, 2 * x)
    return np.asarray(heights[row, column])


def _create_hall(generator: Generator, ring_radius: float, ring_height: float) -> Iterator[Mesh]:
    """Yield walls, pillars and beams that lie outside the ring of lights."""
    height = ring_height + generator.uniform(1, 5)
    for degrees in (0, 90, -90):
        distance = ring_radius * generator.uniform(1.3, 4) + 1.5
        if degrees == 0 or generator.random() < 0.7:
            yield create_box(40, 0.3, height + 6).translate(0, distance, -6).rotate(degrees)
            for x in np.arange(-12, 12, generator.uniform(1, 4)):
                width, depth = generator.uniform(0.15, 0.9, 2)
                pillar = create_box(width, depth, height * generator.uniform(0.3, 1.3))
                yield pillar.translate(x, distance - 0.3).rotate(degrees)
    for y in np.arange(-2, 12, generator.uniform(1.5, 5)):
        yield create_box(40, 0.3, 0.4).translate(0, y, height)


def _sample_placements(
    generator: Generator, ring_radius: float
) -> Iterator[tuple[float, float, float]]:
    """Yield the distance, bearing and size of the main prop, nearby props and background props."""
    yield generator.uniform(0, 0.5), generator.uniform(0, 360), generator.uniform(0.6, 1.3)
    nearby_count = generator.integers(0, 9)
    for _ in range(nearby_count if generator.random() < 0.8 else 0):
        yield generator.uniform(1.5, 5), generator.uniform(0, 360), generator.uniform(0.2, 0.75)
    for _ in range(generator.integers(0, 14)):
        distance = ring_radius + generator.uniform(2.5, 10)
        yield distance, generator.uniform(-70, 70), generator.uniform(0.6, 2.4)


def create_layout(generator: Generator) -> SceneLayout:
    """Sample a scene. As in VIDIT, the light from the south is close to the camera."""
    is_built = generator.random() < 0.45
    camera_distance = generator.uniform(3, 6.5)
    elevation = math.radians(generator.uniform(20, 44))
    camera = (
        generator.normal(0, 0.25),
        -camera_distance * math.cos(elevation),
        camera_distance * math.sin(elevation),
    )
    ring_radius = -camera[1] * generator.uniform(0.65, 1.05)
    ring_height = max(camera[2] * generator.uniform(0.9, 1.45), generator.uniform(2, 2.6))
    heights = _create_terrain(generator, is_built, ring_radius)

    ground = materials.create_ground_material(generator, is_built)
    grid = np.dstack([*np.meshgrid(_GRID_COORDINATES, _GRID_COORDINATES), heights])
    parts = [(create_grid_mesh(grid, is_solid=True), ground)]
    surfaces = [
        materials.create_surface_material(generator, 0.35 if is_built else 0.08) for _ in range(4)
    ]
    foliage = materials.create_foliage_material(generator)
    for distance, bearing, size in _sample_placements(generator, ring_radius):
        is_typical = generator.random() < 0.8
        factories = props.BUILT_PROPS if is_typical == is_built else props.NATURAL_PROPS
        create_prop = factories[generator.integers(len(factories))]
        x = distance * math.sin(math.radians(bearing))
        y = distance * math.cos(math.radians(bearing))
        mesh = merge_meshes(create_prop(generator)).rotate(generator.uniform(0, 360))
        # No prop may intersect the ring of lights or the camera.
        if distance < ring_radius + 2:
            max_height = (0.8 if distance < 1 else 0.45) * min(ring_height, camera[2] + 0.6)
            max_size = max_height / mesh.points[:, 2].max()
        else:
            max_size = (distance - ring_radius - 0.5) / np.hypot(*mesh.points.T[:2]).max()
        material = foliage if create_prop is props.create_plant else surfaces[generator.integers(4)]
        z = float(_get_height(heights, x, y)) - 0.03
        parts.append((mesh.scale(min(size, max_size)).translate(x, y, z), material))
    if is_built and generator.random() < 0.6:
        hall = merge_meshes(_create_hall(generator, ring_radius, ring_height))
        hall_material = replace(surfaces[3], texture=surfaces[3].texture * 0.4)
        parts.append((hall.rotate(generator.uniform(-40, 40)), hall_material))
    if not is_built and generator.random() < 0.6:
        grass = _create_grass(generator, heights)
        parts.append((grass, ground if generator.random() < 0.6 else foliage))
    if generator.random() < 0.4:
        parts.append((merge_meshes(_create_stones(generator, heights)), surfaces[2]))
    return SceneLayout(
        parts=parts,
        camera_position=camera,
        camera_target=(generator.normal(0, 0.2), 0, generator.uniform(0.1, 1.2)),
        field_of_view=generator.uniform(70, 95),
        ring_radius=ring_radius,
        ring_height=ring_height,
        light_range=camera_distance * generator.uniform(2.2, 6),
    )


def _create_grass(generator: Generator, heights: Array) -> Mesh:
    x, y = generator.normal(0, 3.5, (2, generator.integers(300, 5000)))
    centers = np.column_stack([x, y, _get_height(heights, x, y)])
    return create_leaves(generator, centers, generator.uniform(0.02, 0.06))


def _create_stones(generator: Generator, heights: Array) -> Iterator[Mesh]:
    for x, y in generator.normal(0, 3.5, (generator.integers(5, 25), 2)):
        stone = create_rock(generator, generator.uniform(0.05, 0.4))
        yield stone.translate(x, y, float(_get_height(heights, x, y)))
