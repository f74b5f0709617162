"""Direct illumination of surface samples by point lights, with exact shadows.

Camera rays are traced once for a scene, and every light reuses their hits. Instead of tracing a
shadow ray for each sample, the shadow volume of each triangle is tested against a bounding volume
hierarchy over the samples (Sintorn, Olsson and Assarsson, 2011).
"""

import numpy as np

from relightbench.metrics.jit import compile_inline, compile_kernel
from relightbench.synthetic.meshes import Array

_MAX_LEAF_SIZE = 64
_VECTOR_SIZE = 16
_SHADOW_BIAS = 1e-3  # Samples move this far along their normals, so they do not shadow themselves.


@compile_inline
def _compute_plane(u: Array, v: Array, w: Array) -> tuple[float, float, float, float]:
    """Return the coefficients of the plane through `u`, `v` and `w`."""
    ax, ay, az = v[0] - u[0], v[1] - u[1], v[2] - u[2]
    bx, by, bz = w[0] - u[0], w[1] - u[1], w[2] - u[2]
    x, y, z = ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx
    return x, y, z, -(x * u[0] + y * u[1] + z * u[2])


@compile_inline
def _evaluate_plane(plane: tuple[float, ...], x: float, y: float, z: float) -> float:
    return plane[0] * x + plane[1] * y + plane[2] * z + plane[3]


@compile_inline
def _intersects_box(plane: tuple[float, ...], boxes: Array, node: np.uint64) -> bool:
    """Return whether part of the box of `node` is on the positive side of `plane`."""
    extent = abs(plane[0]) * boxes[node, 3] + abs(plane[1]) * boxes[node, 4]
    extent += abs(plane[2]) * boxes[node, 5]
    distance = _evaluate_plane(plane, boxes[node, 0], boxes[node, 1], boxes[node, 2])
    return bool(distance + extent >= 0)


@compile_kernel
def _cast_shadows(
    triangles: Array, light: Array, boxes: Array, positions: Array, visibility: Array
) -> None:
    """Zero `visibility` for the `positions` that one of `triangles` hides from `light`."""
    first_leaf = len(boxes) // 2
    leaf_size = len(visibility) // first_leaf
    for index in range(len(triangles)):
        a, b, c = triangles[index, 0], triangles[index, 1], triangles[index, 2]
        cap = _compute_plane(a, b, c)
        if _evaluate_plane(cap, light[0], light[1], light[2]) >= 0:
            continue
        first = _compute_plane(light, a, b)
        second = _compute_plane(light, b, c)
        third = _compute_plane(light, c, a)
        node = np.uint64(1)
        while True:
            if (
                _intersects_box(first, boxes, node)
                & _intersects_box(second, boxes, node)
                & _intersects_box(third, boxes, node)
                & _intersects_box(cap, boxes, node)
            ):
                if node < first_leaf:
                    node += node
                    continue
                start = np.uint64((np.int64(node) - first_leaf) * leaf_size)
                for offset in range(leaf_size):
                    i = start + np.uint64(offset)
                    x, y, z = positions[0, i], positions[1, i], positions[2, i]
                    is_lit = (
                        (_evaluate_plane(cap, x, y, z) <= 0)
                        | (_evaluate_plane(first, x, y, z) < 0)
                        | (_evaluate_plane(second, x, y, z) < 0)
                        | (_evaluate_plane(third, x, y, z) < 0)
                    )
                    visibility[i] *= np.float32(is_lit)
            while node & np.uint64(1):  # Ascend from right children, then take the next sibling.
                node >>= np.uint64(1)
            if node == 0:
                break
            node += np.uint64(1)


@compile_kernel
def _apply_brdf(
    light: Array,
    positions: Array,
    normals: Array,
    views: Array,
    alphas: Array,
    diffuse: Array,
    specular: Array,
) -> None:
    """Turn the visibility in `diffuse` into Lambertian radiance, and put GGX in `specular`."""
    zero, one, two = np.float32(0), np.float32(1), np.float32(2)
    pi, epsilon = np.float32(np.pi), np.float32(1e-6)
    light_x, light_y, light_z = light[0], light[1], light[2]
    axis_x, axis_y, axis_z = light[3], light[4], light[5]
    disk_radius_squared = light[6] / pi
    isotropy = one if light[6] == 0 else zero
    for i in range(len(diffuse)):
        x, y, z = light_x - positions[0, i], light_y - positions[1, i], light_z - positions[2, i]
        inverse_square = one / (x * x + y * y + z * z + epsilon)
        inverse = np.sqrt(inverse_square)
        cos_light = max((x * normals[0, i] + y * normals[1, i] + z * normals[2, i]) * inverse, zero)
        cos_view = views[0, i] * normals[0, i] + views[1, i] * normals[1, i]
        cos_view = max(cos_view + views[2, i] * normals[2, i], epsilon)
        cos_between = (x * views[0, i] + y * views[1, i] + z * views[2, i]) * inverse
        cos_half_squared = (cos_light + cos_view) * (cos_light + cos_view)
        cos_half_squared = min(cos_half_squared / max(two + two * cos_between, epsilon), one)
        alpha_squared = alphas[i] * alphas[i]
        spread = cos_half_squared * (alpha_squared - one) + one
        masking = cos_light + np.sqrt(alpha_squared + (one - alpha_squared) * cos_light * cos_light)
        masking *= cos_view + np.sqrt(alpha_squared + (one - alpha_squared) * cos_view * cos_view)
        emission = isotropy + max(-(x * axis_x + y * axis_y + z * axis_z) * inverse, zero)
        attenuation = inverse_square / (one + disk_radius_squared * inverse_square)
        diffuse[i] *= cos_light * emission * attenuation / pi
        specular[i] = diffuse[i] * alpha_squared / (spread * spread * masking)


class SurfaceSamples:
    """Points on surfaces, sorted spatially for shading.

    Args:
        positions: N x 3 coordinates, with N >= 1.
        normals: N x 3 unit vectors, on the side that the viewer sees.
        views: N x 3 unit vectors towards the viewer.
        alphas: N GGX roughness parameters in (0, 1].

    Attributes:
        order: The index in the arguments of each value that `shade` returns. Some indices
            occur twice; `shade` returns 0 for one of the two.
        inverse_order: The index in the results of `shade` of each sample.
    """

    def __init__(self, positions: Array, normals: Array, views: Array, alphas: Array) -> None:
        positions = positions + np.float32(_SHADOW_BIAS) * normals
        count = len(positions)
        level_count = ((count - 1) // _MAX_LEAF_SIZE).bit_length()
        padding = -count % (_VECTOR_SIZE << level_count)
        # Padding repeats samples, so that the hierarchy is a complete binary tree.
        padded = np.concatenate([np.arange(count), np.linspace(0, count - 1, padding, dtype=int)])
        permutation, self._boxes = _build_hierarchy(_gather_columns(positions, padded), level_count)
        self.order = padded[permutation]
        self.inverse_order = np.empty_like(permutation)
        self.inverse_order[permutation] = np.arange(len(permutation))
        self.inverse_order = self.inverse_order[:count]
        self._weights = (permutation < count).astype(np.float32)
        self._positions, self._normals, self._views, self._alphas = (
            _gather_columns(values, self.order) for values in (positions, normals, views, alphas)
        )

    def shade(self, light: Array, triangles: Array) -> tuple[Array, Array]:
        """Compute the radiance that a light of unit intensity reflects to the viewer.

        Args:
            light: The 3 coordinates of an isotropic point light, or 7 values for a Lambertian
                disk: its center, unit normal and area. Shadows are cast from the center.
            triangles: T x 3 x 3 float32 vertices of the occluders. Only those that face away
                from the light cast shadows, which suffices for a solid and halves the work.

        Returns:
            The radiances of a white Lambertian surface and the radiances of a GGX lobe
            without Fresnel attenuation, both in `order`.
        """
        light = np.concatenate([light, np.zeros(7 - len(light))], dtype=np.float32)
        diffuse = self._weights.copy()
        specular = np.empty_like(diffuse)
        _cast_shadows(triangles, light, self._boxes, self._positions, diffuse)
        _apply_brdf(
            light, self._positions, self._normals, self._views, self._alphas, diffuse, specular
        )
        return diffuse, specular


def _gather_columns(values: Array, indices: Array) -> Array:
    return np.ascontiguousarray(values.take(indices, axis=0).T, np.float32)


def _build_hierarchy(positions: Array, level_count: int) -> tuple[Array, Array]:
    """Split 3 x N `positions` at the median of the longest axis, `level_count` times.

    Returns:
        The permutation that sorts the positions by leaf, and the center and half extents of each
        node. Node 1 is the root, and node n has the children 2n and 2n + 1.
    """
    permutation = np.arange(positions.shape[1])
    boxes = np.zeros((2 << level_count, 6), np.float32)
    for level in range(level_count + 1):
        nodes = positions.take(permutation, axis=1).reshape(3, 1 << level, -1)
        lower, upper = nodes.min(axis=2), nodes.max(axis=2)
        boxes[1 << level : 2 << level] = np.vstack([upper + lower, upper - lower]).T / 2
        if level < level_count:
            keys = nodes[(upper - lower).argmax(axis=0), np.arange(1 << level)]
            halves = np.argpartition(keys, keys.shape[1] // 2, axis=1)
            halves += np.arange(0, keys.size, keys.shape[1])[:, None]
            permutation = permutation.take(halves.ravel())
    return permutation, boxes
