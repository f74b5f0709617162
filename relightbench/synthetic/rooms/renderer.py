"""Renders one room under 25 flash directions, two windows and a lamp, as a camera records it."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from numpy.random import Generator

from relightbench.data.cases import SYNTHETIC
from relightbench.io import images
from relightbench.io.images import Pixels
from relightbench.synthetic.meshes import Array
from relightbench.synthetic.rooms.layout import ASPECT_RATIO, GRAY_PROBE_ALBEDO, create_room
from relightbench.synthetic.rooms.transport import (
    FLASH_COUNT,
    LIGHT_COUNT,
    SUBSET_COUNT,
    LightTransport,
    Surfaces,
)
from relightbench.synthetic.tracing import Hits, RayTracer

_DIELECTRIC_REFLECTANCE = 0.04
_MAX_BAND_PIXELS = 2**16  # Large images are rendered in bands of rows, which bounds memory.


class RoomRenderer:
    """One room under all its lights.

    Args:
        entropy: The integers that seed the room.
        size: The height in pixels. The width is 1.5 times that.
    """

    def __init__(self, entropy: Sequence[int], size: int) -> None:
        self._entropy = entropy
        generator = np.random.default_rng(entropy)
        self._layout = create_room(generator)
        self._tracer = RayTracer(self._layout.parts)
        self._transport = LightTransport(generator, self._layout, self._tracer)
        self._bump_frequencies = generator.normal(0, generator.uniform(15, 50), (3, 3, 3))
        self._radiances = self._expose(generator, self._render_radiances(size))
        self._gamma = generator.uniform(2.0, 2.4)
        self._flare = generator.uniform(0, 0.03)
        self._noise_level = generator.uniform(0, 0.008)
        self.jpeg_quality = int(generator.integers(88, 98))

    def render_image(self, light: int) -> Pixels:
        """Return the uint8 image under the light with the index `light`."""
        radiance = self._radiances[light]
        noise = np.random.default_rng([*self._entropy, light]).random(
            radiance.shape[1:], np.float32
        )
        exposed = radiance + self._flare * np.minimum(radiance, 2).mean()
        values = np.minimum(exposed, 1.05) ** np.float32(1 / self._gamma)
        values += self._noise_level * (2 * noise - 1)
        return np.asarray(
            cv2.merge(list(np.rint(255 * values.clip(0, 1)).astype(np.uint8))), np.uint8
        )

    def _expose(self, generator: Generator, radiances: Array) -> Array:
        """Scale each image so that the gray probe is equally bright, as in Multi-Illumination."""
        mean_radiances = radiances.mean(axis=(1, 2, 3))
        # The second term limits the exposure where the probe is in deep shadow.
        metered = np.maximum(self._transport.measure_probe(), 0.25 * mean_radiances) + 1e-9
        target = 0.24 * np.exp(generator.normal(0, 0.25)) / GRAY_PROBE_ALBEDO
        white_balance = np.exp(generator.normal(0, 0.03, (3, 1, 1)))
        radiances *= ((target / metered)[:, None, None, None] * white_balance).astype(np.float32)
        if generator.random() < 0.25:  # ambient light, which the flash does not fully outshine
            ambient = radiances[generator.integers(FLASH_COUNT, LIGHT_COUNT)]
            fraction = generator.uniform(0, 0.2)
            radiances[:FLASH_COUNT] += fraction * (ambient - radiances[:FLASH_COUNT])
        return radiances

    def _render_radiances(self, height: int) -> Array:
        """Return the LIGHT_COUNT x 3 x H x W radiance, from 2 x 2 samples for each pixel."""
        width = round(ASPECT_RATIO * height)
        camera = self._layout.camera
        origin, target = camera.position.tolist(), (camera.position + camera.axes[1]).tolist()
        radiances = np.zeros((LIGHT_COUNT, 3, height, width), np.float32)
        band_height = _MAX_BAND_PIXELS // width
        for top in range(0, height, band_height):
            band = radiances[:, :, top : top + band_height]
            rows = range(2 * top, 2 * (top + band.shape[2]))
            size = (2 * width, 2 * height)
            hits = self._tracer.trace(origin, target, camera.field_of_view, size, rows)
            for subset in range(SUBSET_COUNT):
                band += self._shade_subset(hits, subset).reshape(band.shape)
        return radiances

    def _shade_subset(self, hits: Hits, subset: int) -> Array:
        """Return the contribution of one of the four samples of each pixel."""
        selection = np.s_[subset // 2 :: 2, subset % 2 :: 2]
        albedo, positions, normals, views = (
            values[selection].reshape(-1, 3)
            for values in (hits.albedo, hits.positions, hits.normals, hits.views)
        )
        attributes = [
            (material.roughness, material.is_metallic, material.bumpiness)
            for material in self._tracer.materials
        ]
        indices = hits.material_indices[selection].ravel()
        roughness, metallic, bumpiness = np.array(attributes, np.float32).T.take(indices, axis=1)
        normals = normals + bumpiness[:, None] * self._compute_bumps(positions)
        normals /= np.sqrt(np.einsum("nc,nc->n", normals, normals))[:, None] + 1e-9
        diffuse, specular = self._transport.shade(
            Surfaces(positions, normals, views, roughness**2), subset
        )
        weights = np.ascontiguousarray(albedo.T) / SUBSET_COUNT
        diffuse *= weights * (1 - metallic)
        specular *= weights * metallic + _DIELECTRIC_REFLECTANCE / SUBSET_COUNT * (1 - metallic)
        diffuse += specular
        return diffuse

    def _compute_bumps(self, positions: Array) -> Array:
        """Return N x 3 smooth pseudorandom offsets from -1 to 1, which resemble wrinkles."""
        first, second, warp = positions @ self._bump_frequencies.astype(np.float32)
        return np.asarray(np.sin(first + 2 * np.sin(warp / 2)) * np.sin(second / 3))


def render_files(entropy: Sequence[int], size: int, lights: Sequence[int]) -> Iterator[bytes]:
    """Yield a JPEG file for each index in `lights`. See `RoomRenderer` for the other arguments."""
    renderer = RoomRenderer(entropy, size)
    for light in lights:
        yield images.encode_jpeg(renderer.render_image(light), renderer.jpeg_quality, SYNTHETIC)
