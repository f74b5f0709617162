"""Global illumination of a room by instant radiosity (Keller, 1997).

Surface patches act as virtual lights. Their visibility from each pixel does not depend on the
real light, so it is computed once, and each real light is a weighted sum of the virtual ones.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from relightbench.benchmarks.vidit.tone_curve import compute_light_color
from relightbench.synthetic.meshes import Array, create_sphere
from relightbench.synthetic.rooms.layout import RoomLayout
from relightbench.synthetic.shading import SurfaceSamples
from relightbench.synthetic.tracing import RayTracer

# The 25 flash directions of Multi-Illumination, in degrees in the frame of the camera: the
# azimuth (0 is right, 90 is forward) and the angle from straight up.
_FLASH_ANGLES = np.radians([
    (-121.7, 90), (-58.3, 90), (121.7, 90), (58.3, 90), (-90, 31.7),
    (90, 31.7), (0, 58.3), (180, 58.3), (-110.9, 60), (-69.1, 60),
    (-90, 90), (-148.3, 72), (-148.3, 36), (148.3, 36), (0, 0),
    (31.7, 36), (-31.7, 36), (-31.7, 72), (0, 90), (31.7, 72),
    (69.1, 60), (110.9, 60), (90, 90), (180, 90), (148.3, 72),
])  # fmt: skip
FLASH_COUNT = len(_FLASH_ANGLES)
# The lights are ordered as the flashes, the windows, and the lamp.
_WINDOW_COUNT = 2
LIGHT_COUNT = FLASH_COUNT + _WINDOW_COUNT + 1
# The samples of a pixel use different subsets of the virtual lights.
SUBSET_COUNT = 4
_PATCH_COUNT = 288
_DISKS_PER_WINDOW = 16
_CUBE_MAP_SIZE = 20
_BOUNCE_COUNT = 6
_FLASH_HEIGHT = 0.15  # above the lens


@dataclass(frozen=True)
class Surfaces:
    """N surface points."""

    positions: Array  # N x 3
    normals: Array  # N x 3 unit vectors
    views: Array  # N x 3 unit vectors towards the viewer
    alphas: Array  # N GGX roughness parameters


class LightTransport:
    """The direct and indirect illumination of a room under each of `LIGHT_COUNT` lights.

    Args:
        generator: The source of randomness for the lights.
        layout: The room.
        tracer: The ray tracer of `layout.parts`.
    """

    def __init__(self, generator: Generator, layout: RoomLayout, tracer: RayTracer) -> None:
        self._layout = layout
        self._tracer = tracer
        camera = layout.camera
        self._flash_position = camera.position + _FLASH_HEIGHT * camera.axes[2]
        azimuths, polar_angles = _FLASH_ANGLES.T
        right, forward = np.sin(polar_angles) * [np.cos(azimuths), np.sin(azimuths)]
        self._flash_axes = np.column_stack([right, forward, np.cos(polar_angles)]) @ camera.axes
        self._flash_profile = _sample_flash_profile(generator)
        self._lamp_positions = _sample_lamp(generator, layout)
        self._lamp_color = compute_light_color(generator.uniform(3800, 7000))

        # Each disk is a row of its center, normal and area. Intensities are lights x 3 x disks.
        self._disks, self._intensities = _sample_windows(generator, layout)
        patches, albedo = self._sample_patches(generator)
        patch_intensities = self._solve_radiosity(patches, albedo)
        self._disks = np.vstack([self._disks, patches])
        self._intensities = np.dstack([self._intensities, patch_intensities]).astype(np.float32)

    def shade(self, surfaces: Surfaces, subset: int | None = None) -> tuple[Array, Array]:
        """Compute the radiance of `surfaces` under every light.

        Args:
            surfaces: N points.
            subset: Which of the `SUBSET_COUNT` subsets of the virtual lights estimates the
                indirect light, or None to use all of them.

        Returns:
            The LIGHT_COUNT x 3 x N radiance of a white diffuse lobe, and of a white specular one.
        """
        samples = SurfaceSamples(
            surfaces.positions, surfaces.normals, surfaces.views, surfaces.alphas
        )
        selection = slice(subset, None, 1 if subset is None else SUBSET_COUNT)
        intensities = self._intensities[..., selection] * selection.step
        radiances = intensities.reshape(3 * LIGHT_COUNT, -1) @ self._shade_lights(
            samples, self._disks[selection]
        )
        radiances = radiances.reshape(2, LIGHT_COUNT, 3, -1)
        points = np.array([self._flash_position, self._lamp_positions[subset or 0]])
        flash, lamp = self._shade_lights(samples, points).transpose(1, 0, 2)
        beams = self._evaluate_beams(surfaces.positions)
        radiances[:, :FLASH_COUNT] += (beams * flash[:, None])[:, :, None]
        radiances[:, -1] += self._lamp_color[:, None] * lamp[:, None]
        return radiances[0], radiances[1]

    def measure_probe(self) -> Array:
        """Return the mean radiance of the gray probe under each light, if the probe were white."""
        probe = self._layout.gray_probe
        normals = create_sphere(8, 9).points
        view = -self._layout.camera.axes[1]
        normals = normals[normals @ view > 0.2]
        surfaces = _create_diffuse_surfaces(probe.center + 1.02 * probe.radius * normals, normals)
        radiance = self.shade(surfaces)[0].mean(axis=1)
        return np.asarray(np.average(radiance, axis=1, weights=normals @ view))

    def _shade_lights(self, samples: SurfaceSamples, lights: Array) -> Array:
        """Return the 2 x len(lights) x N diffuse and specular radiance at unit intensity."""
        radiances = np.empty((2, len(lights), len(samples.inverse_order)), np.float32)
        for index, light in enumerate(lights):
            for lobe, values in enumerate(samples.shade(light, self._tracer.triangles)):
                values.take(samples.inverse_order, out=radiances[lobe, index], mode="clip")
        return radiances

    def _evaluate_beams(self, positions: Array) -> Array:
        """Return the FLASH_COUNT x N intensities of the flash towards N x 3 `positions`."""
        rays = (positions - self._flash_position).astype(np.float32)
        rays /= np.sqrt(np.einsum("nc,nc->n", rays, rays))[:, None]
        cosines = self._flash_axes.astype(np.float32) @ rays.T
        indices = (cosines * (len(self._flash_profile) - 1)).astype(np.int32)
        return np.asarray(self._flash_profile.take(indices, mode="clip"))

    def _sample_patches(self, generator: Generator) -> tuple[Array, Array]:
        """Return disks that cover the surfaces visible from the flash, and their albedo."""
        origin = self._flash_position
        faces = []
        for axis in (*np.eye(3), *-np.eye(3)):
            size = (_CUBE_MAP_SIZE, _CUBE_MAP_SIZE)
            target, up = (origin + axis).tolist(), np.roll(axis, 1).tolist()
            hits = self._tracer.trace(origin.tolist(), target, 90, size, up=up)
            columns = [hits.positions, hits.normals, hits.views, hits.albedo, -hits.views @ axis]
            faces.append(np.dstack(columns)[hits.mask])
        positions, normals, views, albedo, cosines = np.split(np.vstack(faces), [3, 6, 9, 12], 1)
        solid_angles = (2 / _CUBE_MAP_SIZE) ** 2 * cosines[:, 0] ** 3
        # Patches are densest where the flash points, and near the subject.
        importance = 0.35 + self._evaluate_beams(positions).sum(axis=0)
        importance += 2.5 * (-views @ self._layout.camera.axes[1] > 0.87)
        cumulative = np.cumsum(solid_angles * importance)
        step = cumulative[-1] / _PATCH_COUNT
        chosen = np.searchsorted(cumulative, (np.arange(_PATCH_COUNT) + generator.random()) * step)
        foreshortening = np.maximum((normals * views).sum(axis=1), 0.1)
        areas = step / importance * np.square(positions - origin).sum(axis=1) / foreshortening
        return np.column_stack([positions + 0.005 * normals, normals, areas])[chosen], albedo[
            chosen
        ]

    def _solve_radiosity(self, patches: Array, albedo: Array) -> Array:
        """Return the LIGHT_COUNT x 3 x len(patches) intensities that `patches` reflect."""
        surfaces = _create_diffuse_surfaces(patches[:, :3], patches[:, 3:6])
        areas = patches[:, 6]
        samples = SurfaceSamples(
            surfaces.positions, surfaces.normals, surfaces.views, surfaces.alphas
        )
        form_factors = self._shade_lights(samples, patches)[0] * areas
        # Sampling errors must not let a patch distribute more light than it reflects.
        form_factors /= np.maximum(form_factors.sum(axis=1, keepdims=True), 1)
        direct = self.shade(surfaces)[0] * areas * albedo.T
        intensities: Array = direct
        for _ in range(_BOUNCE_COUNT):
            intensities = direct + albedo.T * (intensities @ form_factors)
        return intensities


def _create_diffuse_surfaces(positions: Array, normals: Array) -> Surfaces:
    return Surfaces(positions, normals, normals, np.ones(len(positions)))


def _sample_flash_profile(generator: Generator) -> Array:
    """Return the intensity of the beam as a table over the cosine to its axis, from 0 to 1."""
    degrees = np.degrees(np.arccos(np.linspace(0, 1, 4096)))
    core = np.exp(-((degrees / generator.uniform(19, 28)) ** 2))
    cutoff = 1 / (1 + np.exp((degrees - generator.uniform(29, 38)) / generator.uniform(1.5, 3.5)))
    spill = generator.uniform(0.0002, 0.002) * (1 - degrees / 90)
    return np.asarray(core * cutoff + spill, np.float32)


def _sample_lamp(generator: Generator, layout: RoomLayout) -> Array:
    """Return SUBSET_COUNT points of a lamp above the height of the camera, or at the ceiling."""
    lowest, highest = layout.bounds + np.array([[0.2], [-0.2]])
    center = generator.uniform(
        [*lowest[:2], layout.camera.position[2]], [highest[0], -0.3, highest[2]]
    )
    return center + generator.normal(0, generator.uniform(0.005, 0.04), (SUBSET_COUNT, 3))


def _sample_windows(generator: Generator, layout: RoomLayout) -> tuple[Array, Array]:
    """Return the disks and intensities of windows in the left, right or rear wall."""
    disks = np.zeros((_WINDOW_COUNT, _DISKS_PER_WINDOW, 7))
    intensities = np.zeros((LIGHT_COUNT, 3, *disks.shape[:2]))
    walls = generator.permutation([(0, 0), (0, 1), (1, 0)])
    for index, (axis, side) in enumerate(walls[:_WINDOW_COUNT]):
        corners = generator.uniform(layout.bounds[0], layout.bounds[1], (3, 3))
        lowest, highest = corners.min(axis=0), corners.max(axis=0)
        lowest[2], highest[2] = generator.uniform(0.8, 1.5), generator.uniform(1.9, 2.25)
        lowest[1], highest[1] = lowest[1] - 0.1, min(highest[1], layout.bounds[1, 1] - 0.3)
        lowest[1] = min(lowest[1], highest[1] - 0.1)
        points = generator.uniform(lowest, highest, (_DISKS_PER_WINDOW, 3))
        inward = 1 - 2 * side
        points[:, axis] = layout.bounds[side, axis] + 0.02 * inward
        disks[index, :, :3] = points
        disks[index, :, 3 + axis] = inward
        disks[index, :, 6] = math.prod(np.delete(highest - lowest, axis)) / _DISKS_PER_WINDOW
        color = compute_light_color(generator.uniform(5500, 8500))
        intensities[FLASH_COUNT + index, :, index] = color[:, None]
    return disks.reshape(-1, 7), intensities.reshape(LIGHT_COUNT, 3, -1)
