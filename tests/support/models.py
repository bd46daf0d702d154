"""A small ResNet and a small transformer, each with a training step."""

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, wide, wider, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(wide, wider, 3, stride, 1, bias=False),
            nn.BatchNorm2d(wider),
            nn.ReLU(inplace=True),
            nn.Conv2d(wider, wider, 3, 1, 1, bias=False),
            nn.BatchNorm2d(wider),
        )
        self.skip = nn.Identity() if wide == wider else nn.Conv2d(wide, wider, 1, stride)

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def resnet():
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 32, 1), Residual(32, 64, 2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), *blocks, *head)
    return model, torch.randn(16, 3, 32, 32), torch.randint(10, (16,))


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(500, 128), encoder, nn.Flatten(0, 1), nn.Linear(128, 500))
    return model, torch.randint(500, (8, 64)), torch.randint(500, (8 * 64,))


def train(model, optimizer, x, y, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    return loss.item()
