"""Score a DRN run stage by stage, to locate where it loses against copying the input.

Usage: python submissions/diagnose_drn.py DATA RUN...

The scenes must have the size that the run trained at. Runs of other track 1 methods get only the
rows of their final output.
"""

import sys

import torch
from torch.nn import functional

import relightbench
from relightbench_baselines.drn.recipes import DRN

_DETAIL_SCALE = 8  # the side, in pixels, below which a variation counts as detail


def blur_images(images):
    small = functional.avg_pool2d(images, _DETAIL_SCALE)
    return functional.interpolate(small, images.shape[-2:], mode="bilinear")


def restore_detail(prediction, source):
    """Apply the blurred ratio of `prediction` to `source` to the pixels of `source`."""
    ratio = (blur_images(prediction.clamp(0, 1)) + 0.05) / (blur_images(source) + 0.05)
    return (source + 0.05) * ratio - 0.05


def predict_outputs(model, source):
    """Return the images to score, by name."""
    outputs = {}
    if isinstance(model, DRN):
        outputs["shadow network"] = (model.generator(2 * source - 1) + 1) / 2
    outputs["final"] = model.relight(source, None)
    outputs["final, with the input's detail"] = restore_detail(outputs["final"], source)
    return outputs


def print_scores(label, prediction, target):
    prediction = (prediction.clamp(0, 1) * 255).round() / 255
    psnr, ssim, lpips = (
        metric(prediction, target, data_range=1.0).mean().item()
        for metric in (relightbench.psnr, relightbench.ssim, relightbench.lpips)
    )
    mps = (ssim + 1 - lpips) / 2
    print(f"{label}: MPS {mps:.4f}, SSIM {ssim:.4f}, LPIPS {lpips:.4f}, PSNR {psnr:.2f}")


@torch.no_grad()
def main(data_directory, *run_directories):
    root = relightbench.DataRoot(data_directory)
    case_count = len(root.split(1, "validation").cases)
    models = {directory: relightbench.load_run(directory) for directory in run_directories}
    for split_name in ("validation", "train"):
        dataset = relightbench.CaseDataset(root.split(1, split_name))
        batch = next(iter(torch.utils.data.DataLoader(dataset, case_count)))
        source, target = batch["input"], batch["truth"]
        print_scores(f"{split_name}, copy", source, target)
        for directory, model in models.items():
            for name, prediction in predict_outputs(model, source).items():
                print_scores(f"{split_name}, {directory}, {name}", prediction, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
