"""The materials of walls, furniture and household objects."""

import colorsys

import cv2
import numpy as np
from numpy.random import Generator

from relightbench.synthetic.materials import Material, create_noise
from relightbench.synthetic.meshes import Array

_SIDE = 64
# Patterns are upright on surfaces that face the camera.
_PROJECTION = np.array([[1.0, 0], [0.3, 1], [0, 1]])
_WOOD_COLOR = np.array([1, 0.55, 0.28])


def sample_log_uniform(generator: Generator, low: float, high: float) -> float:
    """Return a value from `low` to `high` whose logarithm is uniformly distributed."""
    return float(low * (high / low) ** generator.random())


def _sample_white(generator: Generator) -> Array:
    warmth = generator.uniform(-0.01, 0.18)
    tint: Array = np.array([1, 1 - 0.8 * warmth, 1 - 2.2 * warmth]) * generator.uniform(
        0.97, 1.03, 3
    )
    return tint * generator.uniform(0.6, 0.86)


def _sample_color(generator: Generator) -> Array:
    """Return a linear reflectance: white, gray, nearly black, brown or saturated."""
    category = generator.random()
    if category < 0.27:
        return _sample_white(generator)
    if category < 0.57:
        gray = sample_log_uniform(generator, 0.006, 0.45)
        return np.asarray(gray * np.exp(generator.normal(0, 0.12, 3)))
    if category < 0.76:
        red = sample_log_uniform(generator, 0.05, 0.6)
        return np.asarray(red * _WOOD_COLOR ** generator.uniform(0.5, 1.6))
    hue = generator.random() if generator.random() < 0.65 else generator.normal(0.04, 0.06) % 1
    color = colorsys.hsv_to_rgb(hue, generator.uniform(0.15, 0.85), generator.uniform(0.3, 0.92))
    return np.asarray(np.power(color, 2.2))


def _create_plain(generator: Generator, color: Array) -> Array:
    noise = create_noise(generator, _SIDE, 4, generator.uniform(0.7, 1.8))
    return np.asarray(color * np.exp(sample_log_uniform(generator, 0.01, 0.3) * noise[..., None]))


def _create_wood(generator: Generator, color: Array) -> Array:
    grain = cv2.resize(generator.standard_normal((_SIDE, 4), np.float32), (_SIDE, _SIDE))
    return np.asarray(color * np.exp(generator.uniform(0.05, 0.35) * grain[..., None]))


def _create_stripes(generator: Generator, color: Array) -> Array:
    """Return stripes, plaid or tiles."""
    texture = _create_plain(generator, color)
    stripe_color = _sample_color(generator)
    period = generator.integers(4, 33)
    is_stripe = np.arange(_SIDE) % period < generator.integers(1, period // 2 + 1)
    opacity = generator.uniform(0.3, 1)
    texture[is_stripe] += opacity * (stripe_color - texture[is_stripe])
    if generator.random() < 0.6:
        texture[:, is_stripe] += opacity * (stripe_color - texture[:, is_stripe])
    return texture


def _create_print(generator: Generator, color: Array) -> Array:
    """Return overlapping shapes and text, as on packaging and posters."""
    palette = np.array(
        [color, *(_sample_color(generator) for _ in range(generator.integers(1, 5)))]
    )
    indices = np.zeros((_SIDE, _SIDE), np.uint8)
    for shape in generator.integers(4, size=generator.integers(3, 30)):
        x, y, width, height = (generator.random(4) ** [1, 1, 2.5, 2.5] * _SIDE).astype(int).tolist()
        index = int(generator.integers(len(palette)))
        if shape == 0:
            indices[y : y + height + 1, x : x + width + 1] = index
        elif shape == 1:
            cv2.ellipse(indices, (x, y), (width // 2, height // 2), 6 * x, 0, 360, (index,), -1)
        elif shape == 2:
            cv2.line(indices, (x, y), (width, height), (index,))
        else:  # a line of text
            glyphs = generator.random((3, 12)) < 0.55
            scale = 1 + height // 16
            region = indices[y : y + 3 * scale, x : x + 12 * scale]
            mask = glyphs.repeat(scale, 0).repeat(scale, 1)[: len(region), : region.shape[1]]
            region[mask] = index
    return np.asarray(palette[indices] * _create_plain(generator, np.ones(3)))


def _create_material(
    generator: Generator,
    texture: Array,
    extent: float,
    *,
    is_smooth: bool = False,
    is_metallic: bool = False,
    bumpiness: float = 0,
) -> Material:
    if generator.random() < 0.5:
        texture = texture.transpose(1, 0, 2)
    return Material(
        texture=np.ascontiguousarray(np.clip(texture, 0.004, 0.9), np.float32),
        extent=extent,
        roughness=generator.uniform(0.33, 0.8),
        projection=_PROJECTION,
        is_smooth=is_smooth,
        is_metallic=is_metallic,
        bumpiness=bumpiness,
    )


def create_wall_material(generator: Generator, white_probability: float) -> Material:
    """Return paint, which is white with `white_probability`, or else colored or tiled."""
    color = _sample_white(generator)
    texture = color * np.exp(0.015 * create_noise(generator, 16, 4)[..., None])
    if generator.random() >= white_probability:
        color = color + generator.uniform(0.3, 1) * (_sample_color(generator) - color)
        create_pattern = (_create_plain, _create_wood, _create_stripes)[generator.integers(3)]
        texture = create_pattern(generator, color)
    return _create_material(generator, texture, generator.uniform(0.5, 2))


def create_furniture_material(generator: Generator) -> Material:
    """Return wood, laminate, stone or tiles."""
    if generator.random() < 0.4:
        color = sample_log_uniform(generator, 0.05, 0.65) * _WOOD_COLOR ** generator.uniform(
            0.5, 1.4
        )
        texture = _create_wood(generator, color)
    else:
        create_pattern = _create_plain if generator.random() < 0.8 else _create_stripes
        texture = create_pattern(generator, _sample_color(generator))
    return _create_material(generator, texture, generator.uniform(0.3, 1.2))


def create_object_material(
    generator: Generator, size: float, is_smooth: bool, is_fabric: bool
) -> Material:
    """Return the material of an object that is about `size` wide."""
    patterns = (_create_plain, _create_wood, _create_stripes, _create_print)
    create_pattern = patterns[generator.choice(4, p=[0.45, 0.08, 0.12, 0.35])]
    is_metallic = not is_fabric and generator.random() < 0.08
    color = _sample_white(generator) if is_metallic else _sample_color(generator)
    return _create_material(
        generator,
        create_pattern(generator, color),
        size * generator.uniform(0.6, 2),
        is_smooth=is_smooth,
        is_metallic=is_metallic,
        bumpiness=generator.uniform(0, 0.3) if is_fabric else 0,
    )


def create_probe_material(color: tuple[float, float, float], is_metallic: bool = False) -> Material:
    """Return the uniform material of a light probe or of its stand."""
    texture = np.full((2, 2, 3), color, np.float32)
    roughness = 0.3 if is_metallic else 0.75
    return Material(texture, 1, roughness, is_smooth=True, is_metallic=is_metallic)
