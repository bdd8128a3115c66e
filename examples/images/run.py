"""Fine-tunes a pretrained ResNet-18 on FOLDER/CLIENT/CLASS/IMAGE, under client-level privacy."""

import argparse
import random
from pathlib import Path

import numpy as np
import resnet
import torch
from PIL import Image, ImageOps
from torch import nn

import hushfed

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
SPEC = Path(__file__).with_name("images.toml")


class Photos(torch.utils.data.Dataset):
    """An ordinary data set. hushfed seeds its random draws, and reads one batch at a time."""

    def __init__(self, folder, size, augment):
        self.folder, self.size, self.augment = folder, size, augment
        found = (f for f in folder.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
        self.files = sorted(str(file.relative_to(folder)) for file in found)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.folder / self.files[index]
        with Image.open(file) as stored:
            image = ImageOps.fit(stored.convert("RGB"), (self.size * 8 // 7,) * 2)
        spare = image.width - self.size
        left, top = (random.randint(0, spare) if self.augment else spare // 2 for _ in range(2))
        image = image.crop((left, top, left + self.size, top + self.size))
        if self.augment and random.random() < 0.5:
            image = ImageOps.mirror(image)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
        return (pixels - MEAN) / DEVIATION, file.parent.name


def prepared(model, classes, last_block):
    """Noise reaches every weight that trains, so few should."""
    model.requires_grad_(False).layer4[1].requires_grad_(last_block)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False).eval()
    model.fc = nn.Linear(512, classes)
    nn.init.zeros_(model.fc.weight), nn.init.zeros_(model.fc.bias)
    return model


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("test", type=Path, help="test images, as CLASS/IMAGE")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--last-block", action="store_true", help="also train its convolutions")
    parser.add_argument("--out")
    options = parser.parse_args(arguments)

    photos = Photos(options.folder, options.size, augment=True)
    client = [Path(file).parts[0] for file in photos.files]
    data = hushfed.Federation.from_dataset(
        photos, client, Photos(options.test, options.size, False)
    )
    classes = sorted(entry.name for entry in options.test.iterdir() if entry.is_dir())
    encoding = {"classes": classes, "source": "public"}
    spec = hushfed.load_spec(SPEC, {"training.rounds": options.rounds, "data.encoding": encoding})
    model = prepared(resnet.pretrained(), len(classes), options.last_block)
    result = hushfed.simulate(spec, model, data, out=options.out)
    quality, privacy = result.summary["quality"], result.summary["privacy"]
    print(f"accuracy {quality['accuracy']:.3f} at ε = {privacy['epsilon']:.2f} for each client")
    return result


if __name__ == "__main__":
    main()
