"""How often a pretrained classifier in int8 picks the class that it does in fp32."""

import argparse
import copy
import importlib
import importlib.util
import tempfile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from _lazuli.bench import options
from _lazuli.bench.contenders import calibrated_onnx, onnx_runtime

# Photographs that scikit-image ships. No crop of the first is judged.
_CALIBRATED_ON = ("astronaut", "rocket", "camera", "grass")
_JUDGED_ON = ("chelsea", "coffee", "coins", "stereo_motorcycle", "clock", "brick")
_CALIBRATION_CROPS = 32


def _crops(names: tuple[str, ...], count: int, config: dict[str, Any]) -> list[Tensor]:
    import skimage.data

    photographs = []
    for name in names:
        pixels = getattr(skimage.data, name)()
        image = torch.atleast_3d(torch.tensor(pixels[0] if isinstance(pixels, tuple) else pixels))
        photographs.append(image.permute(2, 0, 1).expand(3, -1, -1)[None] / 255)
    mean, spread = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    crops = []
    for number in range(count):
        image = photographs[number % len(photographs)]
        shortest = min(image.shape[2:])
        side = int(torch.randint(shortest // 2, shortest + 1, ()))
        top, left = (int(torch.randint(size - side + 1, ())) for size in image.shape[2:])
        crop = image[..., top : top + side, left : left + side]
        crop = F.interpolate(crop, config["input_size"][1:], mode="bilinear", antialias=True)
        crops.append(((crop - mean) / spread).contiguous())
    return crops


def _by_lazuli(model: torch.nn.Module, crops: list[Tensor]) -> Tensor:
    step = importlib.import_module("lazuli").capture(model.to("lazuli"))
    return torch.cat([step(crop.to("lazuli")).cpu() for crop in crops])


def _by_onnx_runtime(
    model: torch.nn.Module, seen: list[Tensor], crops: list[Tensor]
) -> dict[str, Tensor]:
    """Without VNNI, weights of 8 bits make its sums saturate."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        path, batches = f"{folder}/model.onnx", [[crop.numpy()] for crop in seen]
        torch.onnx.export(model, (seen[0],), path, verbose=False)
        for name, reduces in (("onnxruntime", False), ("with 7 bits", True)):
            run = onnx_runtime(calibrated_onnx(path, batches, reduce_range=reduces))
            results[name] = torch.cat([torch.from_numpy(run([crop.numpy()])) for crop in crops])
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        default="resnet18.a1_in1k,resnet50.a1_in1k",
        help="names of timm's (default: %(default)s)",
    )
    parser.add_argument(
        "--crops", type=options.positive, default=300, help="(default: %(default)s)"
    )


@torch.no_grad()
def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("timm", "skimage", "onnxruntime"))):
        parser.error("it needs timm, scikit-image and ONNX Runtime: install the extra 'peers'")
    import timm

    quantize = importlib.import_module("lazuli").quantize
    print(f"{'model':<24}{'contender':<14}{'top-1 agrees':>13}{'divergence':>12}")
    for name in args.models.split(","):
        torch.manual_seed(0)
        model: Any = timm.create_model(name, pretrained=True).eval()
        seen = _crops(_CALIBRATED_ON, _CALIBRATION_CROPS, model.default_cfg)
        crops = _crops(_JUDGED_ON, args.crops, model.default_cfg)
        wanted = _by_lazuli(copy.deepcopy(model), crops).log_softmax(1)
        theirs = _by_onnx_runtime(model, seen, crops)
        ours = _by_lazuli(quantize(model, calibration=seen, progress=False), crops)
        for contender, got in ({"lazuli": ours} | theirs).items():
            agrees = (got.argmax(1) == wanted.argmax(1)).double().mean()
            divergence = (wanted.exp() * (wanted - got.log_softmax(1))).sum(1).mean()
            print(f"{name:<24}{contender:<14}{agrees:>13.1%}{divergence:>12.4f}", flush=True)
    return 0
