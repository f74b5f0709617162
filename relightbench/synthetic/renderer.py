"""Renders one procedural scene under the forty lights of VIDIT."""

from collections.abc import Iterator, Sequence
from functools import cache

import cv2
import numpy as np

from relightbench.benchmarks.vidit.lights import Light
from relightbench.benchmarks.vidit.tone_curve import apply_tone_curve, compute_light_color
from relightbench.io import depth, images
from relightbench.io.images import Pixels
from relightbench.synthetic.meshes import Array
from relightbench.synthetic.scene_layout import create_layout
from relightbench.synthetic.shading import SurfaceSamples
from relightbench.synthetic.tracing import Hits, RayTracer

_METER_SIZE = 16
_METER_DIRECTIONS = (1, 4, 6)
_SUPERSAMPLING = 2
_MAX_BAND_SAMPLES = 2**19  # Large images are rendered in bands of rows, which bounds memory.
_SPECULAR_WEIGHT = np.float32(0.05)


def _shade_hits(hits: Hits, tracer: RayTracer, lights: Array, supersampling: int) -> Array:
    """Return the L x H x W x 3 direct radiance under L white point `lights` of unit intensity."""
    height, width = (side // supersampling for side in hits.mask.shape)
    radiances = np.zeros((len(lights), height * width, 3), np.float32)
    indices = np.flatnonzero(hits.mask)
    if len(indices):
        albedo, positions, normals, views = (
            values.reshape(-1, 3).take(indices, axis=0)
            for values in (hits.albedo, hits.positions, hits.normals, hits.views)
        )
        roughness = np.array([material.roughness for material in tracer.materials], np.float32)
        roughness = roughness.take(hits.material_indices.take(indices))
        samples = SurfaceSamples(positions, normals, views, roughness**2)
        rows, columns = np.divmod(indices[samples.order], width * supersampling)
        pixel_indices = rows // supersampling * width + columns // supersampling
        specular_weights = _SPECULAR_WEIGHT * (roughness[samples.order] < 1)
        diffuse_weights = albedo.take(samples.order, axis=0).T.copy() * (1 - specular_weights)
        for light, radiance in zip(lights, radiances, strict=True):
            diffuse, specular = samples.shade(light, tracer.triangles)
            values = diffuse_weights * diffuse + specular_weights * specular
            for channel in range(3):
                radiance[:, channel] = np.bincount(pixel_indices, values[channel], len(radiance))
    return radiances.reshape(len(lights), height, width, 3) / supersampling**2


@cache
def _get_tone_table() -> Array:
    """Return the 8-bit value of each radiance, indexed by the upper 20 bits of its float32."""
    radiances = ((np.arange(0x4C000, dtype=np.uint32) << 12) + (1 << 11)).view(np.float32)
    return np.asarray(np.rint(255 * apply_tone_curve(radiances)), np.uint8)


class SceneRenderer:
    """One scene. Light is linear in its color, so all temperatures share a direction render.

    Args:
        entropy: The integers that seed the scene.
        size: The width and height in pixels.
        directions: The direction classes, from 0 to 7, that `render_image` will be asked for.
    """

    def __init__(self, entropy: Sequence[int], size: int, directions: Sequence[int]) -> None:
        generator = np.random.default_rng(entropy)
        self._layout = create_layout(generator)
        self._tracer = RayTracer(self._layout.parts)
        self._bounce = generator.uniform(0, 0.5) * (generator.random() < 0.5)
        self._ambient = generator.uniform(0, 0.12) * (generator.random() < 0.25)
        # All lights share one exposure, which does not depend on `size`.
        metered, _, _ = self._render_direct(_METER_SIZE, 1, _METER_DIRECTIONS)
        target = np.exp(generator.uniform(np.log(0.15), np.log(1.6)))
        self._exposure = np.float32(target / max(np.percentile(metered[..., 1], 92), 1e-5))
        direct, self._albedo, self._positions = self._render_direct(
            size, _SUPERSAMPLING, directions
        )
        self._radiances = {
            direction: self._compute_radiance(radiance, direction)
            for direction, radiance in zip(directions, direct, strict=True)
        }

    def render_image(self, light: Light) -> Pixels:
        """Return the size x size x 3 uint8 image under `light`."""
        radiance = self._radiances[light.direction_class]
        # Broadcasting over whole rows is several times faster than over an axis of length 3.
        colors = np.tile(compute_light_color(light.kelvin), (len(radiance), 1))
        indices = (radiance * colors).view(np.int32) >> 12
        return np.asarray(_get_tone_table().take(indices, mode="clip"), np.uint8)

    def render_depth(self) -> Array:
        """Return the distance from the camera: 0 for the nearest point, 1 for the sky."""
        distances = np.linalg.norm(self._positions - self._layout.camera_position, axis=-1)
        is_hit = self._positions.any(axis=-1)
        near, far = distances[is_hit].min(), distances[is_hit].max()
        return np.where(is_hit, (distances - near) / (far - near), 1).astype(np.float32)

    def _get_light_position(self, direction: int) -> Array:
        return np.array(self._layout.get_light_position(45 * direction), np.float32)

    def _render_direct(
        self, size: int, supersampling: int, directions: Sequence[int]
    ) -> tuple[Array, Array, Array]:
        """Return the direct radiance for each of `directions`, the albedo and the positions."""
        layout = self._layout
        lights = np.array([self._get_light_position(direction) for direction in directions])
        direct = np.empty((len(lights), size, size, 3), np.float32)
        albedo, positions = np.empty((2, size, size, 3), np.float32)
        side = size * supersampling
        band_height = _MAX_BAND_SAMPLES // (side * supersampling)
        for top in range(0, size, band_height):
            band = slice(top, min(top + band_height, size))
            rows = range(band.start * supersampling, band.stop * supersampling)
            hits = self._tracer.trace(
                layout.camera_position,
                layout.camera_target,
                layout.field_of_view,
                (side, side),
                rows,
            )
            direct[:, band] = _shade_hits(hits, self._tracer, lights, supersampling)
            albedo[band] = cv2.resize(
                hits.albedo, (size, band.stop - top), interpolation=cv2.INTER_AREA
            )
            positions[band] = hits.positions[::supersampling, ::supersampling]
        return direct, albedo, positions

    def _compute_radiance(self, direct: Array, direction: int) -> Array:
        """Expose `direct` in place, and approximate indirect light by an image-space blur."""
        offsets = self._positions - self._get_light_position(direction)
        distances_squared = np.einsum("hwc,hwc->hw", offsets, offsets)[..., None]
        falloff = np.clip(1 - (distances_squared / self._layout.light_range**2) ** 2, 0, 1)
        direct *= self._exposure * falloff**2
        small = cv2.resize(np.minimum(direct, 2), (16, 16), interpolation=cv2.INTER_AREA)
        blurred = cv2.resize(cv2.GaussianBlur(small, (0, 0), 1.5), direct.shape[:2])
        direct += self._albedo * (self._bounce * blurred + self._ambient)
        return direct


def render_files(
    entropy: Sequence[int], size: int, views: Sequence[tuple[Light | None, str]]
) -> Iterator[bytes]:
    """Yield the content of a file for each of `views`.

    Args:
        entropy: The integers that seed the scene.
        size: The width and height in pixels.
        views: The light and the PNG mark of each file. A light of None selects the depth map.
    """
    directions = sorted({light.direction_class for light, _ in views if light})
    renderer = SceneRenderer(entropy, size, directions)
    for light, mark in views:
        if light is None:
            yield depth.encode_depth(renderer.render_depth())
        else:
            yield images.encode_png(renderer.render_image(light), mark)
