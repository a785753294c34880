"""A U-Net and a YOLO-style detector in miniature."""

import torch
from torch import nn
from torch.nn import functional as F


def convolution(inputs, outputs, kernel=3, stride=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down1 = convolution(3, width, activation=nn.ReLU)
        self.down2 = convolution(width, 2 * width, activation=nn.LeakyReLU)
        self.middle = nn.Sequential(
            nn.Conv2d(2 * width, 4 * width, 3, padding=1), nn.GroupNorm(4, 4 * width), nn.SiLU()
        )
        self.enlarge = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.up2 = convolution(4 * width, width, activation=nn.ReLU)
        self.up1 = convolution(2 * width, width, activation=nn.ReLU)
        self.head = nn.Conv2d(width, 2, 3)

    def forward(self, image):
        first = self.down1(image)
        second = self.down2(F.max_pool2d(first, 2))
        x = self.up2(torch.cat([self.enlarge(self.middle(F.avg_pool2d(second, 2))), second], 1))
        x = self.up1(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), first], 1))
        return self.head(F.pad(x, (1, 1, 1, 1), mode="reflect")).sigmoid()


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.enter, self.leave = convolution(inputs, outputs, 1), convolution(3 * outputs // 2, outputs, 1)
        self.bottleneck = nn.Sequential(*(convolution(outputs // 2, outputs // 2) for _ in range(2)))

    def forward(self, x):
        kept, worked = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([kept, worked, worked + self.bottleneck(worked)], 1))


class Yolo(nn.Module):
    def __init__(self, width=16, classes=5, bins=4):
        super().__init__()
        self.classes, self.bins = classes, bins
        self.fine = nn.Sequential(
            convolution(3, width, 3, 2), convolution(width, width, 3, 2), CrossStage(width, width)
        )
        self.coarse = convolution(width, 2 * width, 3, 2)
        self.pyramid, self.neck = convolution(6 * width, 2 * width, 1), CrossStage(3 * width, width)
        self.upsample = nn.Upsample(scale_factor=2, mode="nearest")
        self.heads = nn.ModuleList(nn.Conv2d(size, 4 * bins + classes, 1) for size in (width, 2 * width))

    def forward(self, image):
        fine = self.fine(image)
        pooled = [self.coarse(fine)]
        for _ in range(2):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.pyramid(torch.cat(pooled, 1))
        fine = self.neck(torch.cat([self.upsample(coarse), fine], 1))
        cells = torch.cat([head(x).flatten(2) for head, x in zip(self.heads, (fine, coarse))], 2)
        boxes, scores = cells.split((4 * self.bins, self.classes), 1)
        shares = boxes.view(boxes.shape[0], 4, self.bins, -1).transpose(1, 2).softmax(1)
        distances = (shares * torch.arange(self.bins, dtype=shares.dtype, device=shares.device).view(1, -1, 1, 1)).sum(
            1
        )
        near, far = distances.chunk(2, 1)
        return torch.cat([(far - near) / 2, near + far, scores.sigmoid()], 1)
