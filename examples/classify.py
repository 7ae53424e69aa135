"""Says what a picture shows, with a PyTorch ResNet-50.

pip install ".[torch]" transformers pillow
python examples/classify.py cat.jpg
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import texelrt

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read_picture(path):
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    centre = ImageOps.fit(picture, (256, 256)).crop((16, 16, 240, 240))
    values = (np.asarray(centre, np.float32) / 255 - MEAN) / DEVIATION
    return torch.from_numpy(values.transpose(2, 0, 1)[None].copy())


def main(path):
    pixels = read_picture(path)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    classify = texelrt.from_torch(model, pixels)
    chances, classes = classify(pixels).logits[0].softmax(0).topk(5)
    for chance, label in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%}  {model.config.id2label[label]}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
