"""What ``tapegraph train`` does on a folder, in PyTorch with a DataLoader. It prints a line after each epoch."""

import argparse
import copy

import timm
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

MODEL, MEAN, STD = "resnet18.a1_in1k", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photographs(folder, size, augment=()):
    cropped = transforms.RandomResizedCrop(size, scale=(0.5, 1))
    steps = [cropped] if "crop" in augment else [transforms.Resize(size), transforms.CenterCrop(size)]
    steps += [transforms.RandomHorizontalFlip()] * ("flip" in augment)
    steps += [transforms.RandomRotation(15, transforms.InterpolationMode.BILINEAR)] * ("rotate" in augment)
    return ImageFolder(folder, transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]))


@torch.no_grad()
def accuracy(model, examples):
    return sum(int((model.eval()(x).argmax(1) == y).sum()) for x, y in DataLoader(examples, 64)) / len(examples)


def main():
    parser = argparse.ArgumentParser()
    for name in ("data", "augment", "test"):
        parser.add_argument(f"--{name}")
    for name in ("size", "epochs", "batch-size", "warmup", "workers", "seed"):
        parser.add_argument(f"--{name}", type=int, default=0)
    for name in ("lr", "clip-norm", "validation"):
        parser.add_argument(f"--{name}", type=float, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    plain, varied = (photographs(options.data, options.size, each) for each in ((), options.augment.split(",")))
    order, held = torch.randperm(len(plain)).tolist(), round(len(plain) * options.validation)
    workers = {"num_workers": options.workers, "persistent_workers": options.workers > 0}
    loader = DataLoader(Subset(varied, order[held:]), options.batch_size, shuffle=True, **workers)
    model = timm.create_model(MODEL, pretrained=True, num_classes=len(plain.classes))
    model = model.to(memory_format=torch.channels_last)
    optimizer, warmup = torch.optim.AdamW(model.parameters(), options.lr, fused=True), options.warmup
    rising = LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1)
    falling = CosineAnnealingLR(optimizer, options.epochs * len(loader) - warmup)
    scheduler, best = SequentialLR(optimizer, [rising, falling], [warmup]), (-1, None)
    for epoch in range(1, options.epochs + 1):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model.train()(x.to(memory_format=torch.channels_last)), y).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip_norm)
            optimizer.step()
            scheduler.step()
        if held and (score := accuracy(model, Subset(plain, order[:held]))) > best[0]:
            best = score, copy.deepcopy(model)
        print(f"epoch {epoch}", flush=True)
    if options.test:
        print(accuracy(best[1], photographs(options.test, options.size)))


if __name__ == "__main__":
    main()
