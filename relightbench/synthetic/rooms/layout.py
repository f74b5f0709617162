"""The layout of a room, in meters. The camera looks roughly north, at a subject above x = y = 0."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from relightbench.synthetic.materials import Material
from relightbench.synthetic.meshes import Array, Mesh, create_box, create_grid_mesh, create_sphere
from relightbench.synthetic.rooms import objects, textures
from relightbench.synthetic.rooms.textures import sample_log_uniform

Part = tuple[Mesh, Material]

ASPECT_RATIO = 1.5
GRAY_PROBE_ALBEDO = 0.2
_PROBE_MESH = create_sphere(9, 14)


@dataclass(frozen=True)
class Camera:
    """A pinhole camera."""

    position: Array
    axes: Array  # 3 x 3; the rows are the unit vectors right, forward and up
    frame_height: float  # the height of the image plane at a distance of 1

    @property
    def field_of_view(self) -> float:
        """The horizontal angle in degrees."""
        return 2 * math.degrees(math.atan(ASPECT_RATIO * self.frame_height / 2))


@dataclass(frozen=True)
class Probe:
    """A sphere in front of the subject, like the two in each Multi-Illumination scene."""

    center: Array
    radius: float


@dataclass(frozen=True)
class RoomLayout:
    """The geometry of one room."""

    parts: list[Part]
    bounds: Array  # 2 x 3: the lowest and the highest corner
    camera: Camera
    gray_probe: Probe  # It sets the exposure, also in rooms where it has no mesh.


def create_room(generator: Generator) -> RoomLayout:
    """Sample a room with a cluttered floor, table, shelf or sofa in front of the camera."""
    distance = sample_log_uniform(generator, 0.7, 2.6)
    frame_height = generator.uniform(0.55, 0.75 if generator.random() < 0.85 else 1.1)
    span = distance * frame_height  # the height of the frame at the subject
    support = generator.choice(["floor", "table", "shelves", "sofa"], p=[0.2, 0.42, 0.23, 0.15])
    base = 0 if support == "floor" else generator.uniform(0.4, 1.0)
    pitch = generator.uniform(0, 22) if support == "shelves" else generator.triangular(0, 15, 60)
    target_height = base + span * generator.uniform(0.05, 0.4) * math.cos(math.radians(pitch))
    camera = _create_camera(generator, target_height, distance, pitch, frame_height)
    bounds = _sample_bounds(generator, camera, span)
    probes = _place_probes(generator, camera, distance, base)

    parts = list(_create_shell(generator, bounds))
    parts += _create_distant_furniture(generator, bounds, camera, span)
    wall_y = bounds[1, 1]
    contents = list(_create_wall_decorations(generator, wall_y, target_height, span, parts[0][1]))
    if support == "shelves":
        contents += _create_shelves(generator, base, span, wall_y)
    else:
        if support == "table":
            contents += _create_table(generator, base, span, wall_y)
        elif support == "sofa":
            contents += _create_sofa(generator, base, span)
        count = round(sample_log_uniform(generator, 3, 30))
        y_range = (-0.4 * span, min(wall_y - 0.05 * span, 0.8 * span))
        max_size = span * min(0.8, 2 / math.sqrt(count))
        contents += _scatter_objects(generator, count, max_size, 0.7 * span, y_range, base)
    obstacles = [Probe(camera.position, 0.3), *probes]
    parts += [part for part in contents if not _intersects(part[0], obstacles)]
    if generator.random() < 0.8:
        parts += _create_probe_parts(*probes)
    return RoomLayout(parts, bounds, camera, probes[0])


def _create_camera(
    generator: Generator, target_height: float, distance: float, pitch: float, frame_height: float
) -> Camera:
    yaw = float(np.clip(generator.normal(0, 22), -55, 55))
    axes = Mesh(np.eye(3), np.empty(0)).rotate(-pitch, 0).rotate(yaw).points
    return Camera(np.array([0, 0, target_height]) - distance * axes[1], axes, frame_height)


def _sample_bounds(generator: Generator, camera: Camera, span: float) -> Array:
    x, y, z = camera.position
    left, right, rear = (sample_log_uniform(generator, 0.4, 3.5) for _ in range(3))
    is_against_wall = generator.random() < 0.82
    far = span * generator.uniform(0.2, 0.7) if is_against_wall else generator.uniform(1, 4)
    lowest = [min(x, 0) - left, y - rear, 0]
    highest = [max(x, 0) + right, far, max(generator.uniform(2.3, 3.2), z + 0.6)]
    return np.array([lowest, highest])


def _place_probes(
    generator: Generator, camera: Camera, distance: float, base: float
) -> list[Probe]:
    """Return two probes at the lower edge of the frame, above the surface at height `base`."""
    angular_radius = camera.frame_height * sample_log_uniform(generator, 0.035, 0.11)
    offset = generator.normal(0, 0.22)
    separation = generator.uniform(0.15, 0.45) * generator.choice([-1, 1])
    depth = distance * generator.uniform(0.45, 0.7)
    height = -generator.uniform(0.33, 0.45) * camera.frame_height
    probes = []
    for x in np.clip([offset - separation, offset + separation], -0.66, 0.66):
        ray = np.array([x * camera.frame_height, 1, height]) @ camera.axes
        max_depth = (camera.position[2] - base) / (2 * angular_radius - ray[2])
        probe_depth = min(depth, max_depth)
        probes.append(Probe(camera.position + probe_depth * ray, probe_depth * angular_radius))
    return probes


def _create_probe_parts(gray: Probe, chrome: Probe) -> Iterator[Part]:
    stand_material = textures.create_probe_material((0.5, 0.25, 0.06))
    for probe, material in [
        (gray, textures.create_probe_material((GRAY_PROBE_ALBEDO,) * 3)),
        (chrome, textures.create_probe_material((0.6, 0.6, 0.6), is_metallic=True)),
    ]:
        yield _PROBE_MESH.scale(probe.radius).translate(*probe.center), material
        stand = create_box(0.2, 0.2, 4).translate(0, 0, -4.5).scale(probe.radius)
        yield stand.translate(*probe.center), stand_material


def _intersects(mesh: Mesh, probes: list[Probe]) -> bool:
    """Return whether the bounding box of `mesh` intersects one of `probes`."""
    lowest, highest = mesh.points.min(axis=0), mesh.points.max(axis=0)
    return any(
        math.dist(probe.center, np.clip(probe.center, lowest, highest)) < probe.radius
        for probe in probes
    )


def _create_shell(generator: Generator, bounds: Array) -> Iterator[Part]:
    """Yield the far wall, then the other walls, the ceiling and the floor."""
    corners = np.stack(np.meshgrid(*bounds.T, indexing="ij"), axis=-1)
    paint = textures.create_wall_material(generator, 0.8)
    for face in (corners[:, 1], corners[:, 0], corners[0], corners[1]):
        has_own_material = generator.random() < 0.2
        material = textures.create_wall_material(generator, 0.2) if has_own_material else paint
        yield create_grid_mesh(face), material
    yield create_grid_mesh(corners[:, :, 1]), textures.create_wall_material(generator, 0.97)
    yield create_grid_mesh(corners[:, :, 0]), textures.create_furniture_material(generator)


def _create_distant_furniture(
    generator: Generator, bounds: Array, camera: Camera, span: float
) -> Iterator[Part]:
    """Yield cabinets along the walls, which color and obstruct the bounced light."""
    for _ in range(generator.integers(1, 7)):
        sizes = generator.uniform([0.3, 0.3, 0.5], [1.5, 1.5, 2.1])
        position = generator.uniform(bounds[0], bounds[1], 3)[:2]
        axis = generator.integers(2)
        position[axis] = bounds[generator.integers(2), axis]
        cabinet = create_box(*sizes).translate(*position)
        line_of_sight = [
            Probe(camera.position * [fraction, fraction, 1], 0.3 + 0.3 * span)
            for fraction in np.linspace(0, 1, 4)
        ]
        if not _intersects(cabinet.scale([1, 1, 10]), line_of_sight):
            yield cabinet, textures.create_furniture_material(generator)


def _create_wall_decorations(
    generator: Generator, wall_y: float, height: float, span: float, wall_material: Material
) -> Iterator[Part]:
    """Yield pictures, moldings, doors and curtains on the far wall."""
    scale = span + 0.3 * wall_y
    for _ in range(generator.integers(0, 7)):
        width, tallness = scale * generator.uniform(0.08, 0.7, 2)
        x, z = generator.uniform(-0.9, 0.9) * scale, height + generator.uniform(-0.5, 0.4) * scale
        category = generator.random()
        if category < 0.2:
            curtain = objects.create_curtain(generator).scale([width, width, 3 * tallness])
            material = textures.create_object_material(generator, width, True, True)
            yield curtain.translate(x, wall_y - 0.08 * width, z - tallness), material
            continue
        if category < 0.55:
            material = textures.create_object_material(generator, width, False, False)
        else:
            is_painted = generator.random() < 0.6
            material = (
                wall_material if is_painted else textures.create_furniture_material(generator)
            )
            width *= generator.choice([0.1, 1, 2])
            tallness *= generator.choice([0.1, 1, 4])
        thickness = scale * sample_log_uniform(generator, 0.01, 0.25)
        yield (
            create_box(width, thickness, tallness).translate(x, wall_y, z - tallness / 2),
            material,
        )


def _create_table(generator: Generator, base: float, span: float, wall_y: float) -> Iterator[Part]:
    """Yield a table or a counter, optionally under a wall cabinet."""
    width = span * generator.uniform(1.2, 4)
    front = -span * generator.uniform(0.35, 0.9)
    back = min(wall_y, span)
    top = create_box(width, back - front, 0.035).translate(0, (front + back) / 2, base - 0.035)
    yield top, textures.create_furniture_material(generator)
    material = textures.create_furniture_material(generator)
    body_width = width * generator.choice([0.1, 0.95])
    body = create_box(body_width, 0.85 * (back - front), base - 0.035)
    yield body.translate(0, (front + back) / 2), material
    if generator.random() < 0.3:
        cabinet = create_box(width * generator.uniform(0.4, 1), 0.6, 0.7)
        x = generator.normal(0, 0.3 * span)
        yield cabinet.translate(x, wall_y, base + generator.uniform(0.4, 0.65)), material


def _create_sofa(generator: Generator, base: float, span: float) -> Iterator[Part]:
    material = textures.create_object_material(generator, 0.5 * span, True, True)
    seat = objects.create_cloth(generator).scale([2 * span, 1.1 * span, 0.3 * span])
    yield seat.translate(0, 0, base - 0.13 * span), material
    yield create_box(2.8 * span, 1.5 * span, max(0.01, base - 0.12 * span)), material
    for x in np.arange(-1, 2) + generator.uniform(-0.5, 0.5):
        cushion = objects.create_cushion(generator).scale(np.array([1, 0.5, 1.3]) * span)
        yield cushion.translate(x * span, 0.4 * span, base - 0.1 * span), material


def _create_shelves(
    generator: Generator, base: float, span: float, wall_y: float
) -> Iterator[Part]:
    material = textures.create_furniture_material(generator)
    half_width = span * generator.uniform(0.45, 1)
    front = -span * generator.uniform(0, 0.15)
    back = min(wall_y, span * generator.uniform(0.2, 0.5))
    spacing = span * generator.uniform(0.28, 0.65)
    middle = (front + back) / 2
    levels = [base + index * spacing for index in range(-1, 3) if base + index * spacing > 0]
    for z in levels:
        board = create_box(2 * half_width, back - front, 0.02)
        yield board.translate(0, middle, z - 0.02), material
        count = int(generator.integers(1, 7))
        yield from _scatter_objects(
            generator, count, 0.9 * spacing, half_width, (middle, middle), z
        )
    height = levels[-1] + spacing
    for x in (-half_width, half_width):
        yield create_box(0.03, back - front, height).translate(x, middle), material
    if generator.random() < 0.6:
        yield create_box(2 * half_width, 0.01, height).translate(0, back), material


def _scatter_objects(
    generator: Generator,
    count: int,
    max_size: float,
    half_width: float,
    y_range: tuple[float, float],
    z: float,
) -> Iterator[Part]:
    sizes = [max_size * sample_log_uniform(generator, 0.3, 1) for _ in range(count)]
    for mesh, material in objects.create_objects(generator, sizes):
        x = generator.uniform(-half_width, half_width)
        yield mesh.translate(x, generator.uniform(*y_range), z), material
