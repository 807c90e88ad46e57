"""Classifies an image with a pretrained ResNet-50: `python examples/classify_image.py [IMAGE]`."""

import sys

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import lazuli

image = Image.open(sys.argv[1]) if len(sys.argv) > 1 else Image.radial_gradient("L")
pixels = torch.from_numpy(np.array(image.convert("RGB").resize((224, 224)))) / 255
pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
batch = pixels.permute(2, 0, 1)[None]

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
with torch.no_grad():
    for device in (torch.device("cpu"), lazuli.device()):
        logits = model.to(device)(batch.to(device)).logits
        print(f"{device}: {model.config.id2label[int(logits.argmax())]}")
