"""Camera rays, traced by Mitsuba. Only worker processes import this module; see `workers`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import drjit
import mitsuba
import numpy as np

from relightbench.synthetic.materials import Material
from relightbench.synthetic.meshes import Array, Mesh, merge_meshes

mitsuba.set_variant("scalar_rgb")
drjit.set_thread_count(1)  # Each core has its own worker process.

# The default block size depends on the thread count, and the sample positions depend on it.
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Hits:
    """The first intersection of one ray for each pixel. Positions are 0 where a ray escapes."""

    albedo: Array  # H x W x 3
    positions: Array  # H x W x 3
    normals: Array  # H x W x 3 unit vectors, on the side that faces the camera
    views: Array  # H x W x 3 unit vectors towards the camera
    material_indices: Array  # H x W indices into `RayTracer.materials`
    mask: Array  # H x W booleans, true where the ray hit a surface


def _load_plugin(**description: Any) -> Any:
    return mitsuba.load_dict(description, parallel=False, optimize=False)


def _create_shape(mesh: Mesh, material: Material) -> Any:
    texture = {
        "type": "bitmap",
        "bitmap": mitsuba.Bitmap(material.texture),
        "raw": True,
        "wrap_mode": "mirror",
    }
    shape = mitsuba.Mesh("part", face_normals=not material.is_smooth)
    shape.from_fields(
        faces=mesh.faces.astype(np.uint32),
        positions=mesh.points.astype(np.float32),
        texcoords=(mesh.points @ material.projection / material.extent).astype(np.float32),
    )
    shape.set_bsdf(_load_plugin(type="diffuse", reflectance=texture))
    return shape


class RayTracer:
    """Intersects camera rays with textured meshes.

    Args:
        parts: Each mesh of the scene with its material.

    Attributes:
        materials: The distinct materials of `parts`.
        triangles: T x 3 x 3 float32 vertices, with both sides of meshes that are not solids.
    """

    def __init__(self, parts: Sequence[tuple[Mesh, Material]]) -> None:
        materials = list({id(material): material for _, material in parts}.values())
        shapes = {}
        materials_by_id = {}
        for index, material in enumerate(materials):
            shape = _create_shape(
                merge_meshes(mesh for mesh, owner in parts if owner is material), material
            )
            shape.set_id(f"part{index}")
            shapes[shape.id()] = shape
            materials_by_id[shape.id()] = material
        self._scene = _load_plugin(type="scene", **shapes)
        self.materials = [materials_by_id[shape.id()] for shape in self._scene.shapes()]
        self._integrator = _load_plugin(
            type="aov", aovs="a:albedo,p:position,n:sh_normal,s:shape_index", block_size=_BLOCK_SIZE
        )
        front_sides = [mesh.points[mesh.faces] for mesh, _ in parts]
        back_sides = [mesh.points[mesh.faces[:, ::-1]] for mesh, _ in parts if not mesh.is_solid]
        triangles = np.concatenate(front_sides + back_sides)
        areas = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
        # The shadow volume of a degenerate triangle is unbounded, which defeats culling.
        self.triangles = triangles[np.abs(areas).max(axis=1) > 1e-9].astype(np.float32)

    def trace(
        self,
        origin: Sequence[float],
        target: Sequence[float],
        field_of_view: float,
        size: tuple[int, int],
        rows: range | None = None,
        up: Sequence[float] = (0, 0, 1),
    ) -> Hits:
        """Trace one jittered ray for each pixel of a perspective camera.

        Args:
            origin: The position of the camera.
            target: A point on its optical axis.
            field_of_view: The horizontal angle in degrees.
            size: The width and height in pixels.
            rows: The consecutive rows to trace, or None for all.
            up: The direction of the top of the image.
        """
        rows = rows or range(size[1])
        film = {
            "type": "hdrfilm",
            "width": size[0],
            "height": size[1],
            "crop_offset_y": rows.start,
            "crop_height": len(rows),
            "rfilter": {"type": "box"},
        }
        sensor = _load_plugin(
            type="perspective",
            fov=field_of_view,
            to_world=mitsuba.ScalarTransform4f().look_at(origin, target, up),
            film=film,
            sampler={"type": "stratified", "sample_count": 1},
        )
        channels = np.array(self._integrator.render(self._scene, sensor, seed=0, spp=1))[..., -10:]
        albedo, positions, normals = (channels[..., i : i + 3].copy() for i in (0, 3, 6))
        views = np.array(origin, np.float32) - positions
        views /= np.sqrt(np.einsum("hwc,hwc->hw", views, views))[..., None]
        normals *= np.sign(np.einsum("hwc,hwc->hw", views, normals))[..., None]
        shape_numbers = channels[..., 9].astype(int)  # 0 is the background
        return Hits(albedo, positions, normals, views, shape_numbers - 1, shape_numbers > 0)
