"""Procedural materials."""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.random import Generator

from relightbench.synthetic.meshes import Array

# Linear reflectances: grass, moss, soil, sand, stone, slate, brick and wood.
_NATURAL_COLORS = np.array([
    (0.20, 0.24, 0.08), (0.08, 0.13, 0.04), (0.24, 0.17, 0.11), (0.48, 0.42, 0.31),
    (0.34, 0.34, 0.33), (0.15, 0.16, 0.18), (0.34, 0.19, 0.13), (0.38, 0.26, 0.15),
])  # fmt: skip
_PAINT_COLORS = np.array(
    [(0.5, 0.08, 0.05), (0.65, 0.33, 0.05), (0.06, 0.16, 0.45), (0.7, 0.7, 0.7)]
)


@dataclass(frozen=True)
class Material:
    """The reflectance of a surface."""

    texture: Array  # side x side x 3 linear float32 reflectances
    extent: float  # the length that the texture covers before it repeats
    roughness: float  # the square root of the GGX alpha, in (0, 1]; 1 has no specular lobe
    # The 3 x 2 map from positions to texture coordinates. The default suits walls and floors.
    projection: Array = field(
        default_factory=lambda: np.array([[0.94, -0.34], [0.34, 0.94], [0.6, 0.8]])
    )
    is_smooth: bool = False  # whether normals are interpolated across faces
    is_metallic: bool = False  # whether `texture` colors the specular lobe, with no diffuse one
    bumpiness: float = 0  # the amplitude of a perturbation of the normals


def create_noise(generator: Generator, side: int, cell_count: int, falloff: float = 0.75) -> Array:
    """Sum octaves of smooth noise.

    Args:
        generator: The source of randomness.
        side: The width and height of the result: `cell_count` times a power of two.
        cell_count: The resolution of the coarsest octave.
        falloff: The amplitude of each octave relative to the previous one.

    Returns:
        side x side values with a mean of about 0 and a standard deviation of 1.
    """
    total = generator.standard_normal((cell_count, cell_count), np.float32)
    for octave in range(1, int(math.log2(side / cell_count)) + 1):
        detail = generator.standard_normal((cell_count << octave,) * 2, np.float32)
        upsampled = cv2.resize(total, detail.shape, interpolation=cv2.INTER_CUBIC)
        total = upsampled + falloff**octave * detail
    normalised: Array = total / total.std()
    return normalised


def _sample_color(generator: Generator, paint_probability: float) -> Array:
    is_painted = generator.random() < paint_probability
    color: Array = generator.choice(_PAINT_COLORS if is_painted else _NATURAL_COLORS)
    darkening = 0.15 if generator.random() < 0.12 else 1
    return color * darkening * np.exp(generator.normal(0, 0.3) + generator.normal(0, 0.06, 3))


def create_material(
    generator: Generator, texture: Array, extent: float, gloss_probability: float
) -> Material:
    """Clip `texture` to plausible reflectances, and sample a roughness."""
    roughness = generator.uniform(0.2, 0.6) if generator.random() < gloss_probability else 1
    return Material(np.clip(texture, 0.002, 0.9).astype(np.float32), extent, roughness)


def create_surface_material(generator: Generator, paint_probability: float) -> Material:
    """Return a material for outdoor props and walls."""
    grain = create_noise(generator, 64, 4, generator.uniform(0.7, 1.1))[..., None]
    color = _sample_color(generator, paint_probability)
    texture = color * np.exp(generator.uniform(0.1, 0.5) * grain)
    if generator.random() < 0.4:  # the joints of planks or masonry
        texture[:: generator.integers(6, 22)] *= 0.3
    return create_material(generator, texture, generator.uniform(1.5, 4), 0.3)


def create_foliage_material(generator: Generator) -> Material:
    """Return a matte green material."""
    grain = np.exp(0.4 * create_noise(generator, 16, 4, 1)[..., None])
    color = _NATURAL_COLORS[generator.integers(2)] * generator.uniform(0.6, 1.4)
    return create_material(generator, color * grain, 2, 0)


def create_ground_material(generator: Generator, is_paved: bool) -> Material:
    """Return a material with patches of two colors, and often with joints if `is_paved`."""
    first = _sample_color(generator, 0.03)
    if generator.random() < 0.5:
        second = (first + _sample_color(generator, 0.03)) / 2
    else:
        second = _sample_color(generator, 0)
    patches = cv2.resize(create_noise(generator, 128, 4), (256, 256))[..., None]
    fraction = np.clip(generator.uniform(-1, 0.5) + generator.uniform(0.5, 3) * patches, 0, 1)
    grain = create_noise(generator, 256, 16, generator.uniform(0.95, 1.5))[..., None]
    texture = (first + (second - first) * fraction) * np.exp(generator.uniform(0.1, 0.7) * grain)
    if is_paved and generator.random() < 0.7:
        texture[:: generator.integers(10, 40)] *= 0.3
        texture[:, :: generator.integers(10, 40)] *= 0.3
    return create_material(generator, texture, generator.uniform(7, 14), 0.6 if is_paved else 0.2)
