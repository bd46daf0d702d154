"""Cells that define a model and its `step()`."""

from __future__ import annotations

# With no learning, every step does the same work: an overfitted model slows down on denormal gradients.
_STEP = """
optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.0)
def step():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""
_HEAD = "import torch\nfrom torch import nn\ntorch.manual_seed(0)\ntorch.set_num_threads(1)\n"

TINY = (
    _HEAD
    + """
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
x, y = torch.randn(32, 32), torch.randint(4, (32,))
"""
    + _STEP.format(optimizer="SGD")
)

# A million of these take a minute or two.
LEAST = (
    _HEAD
    + """
weight, x = torch.ones(16, 16, requires_grad=True), torch.ones(16)
def step():
    weight.grad = None
    (weight @ x).sum().backward()
"""
)

TRANSFORMER = (
    _HEAD
    + """
layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(64 * 128, 10))
x, y = torch.randn(16, 64, 128), torch.randint(10, (16,))
"""
    + _STEP.format(optimizer="AdamW")
)

RESNET = (
    _HEAD
    + """
def unit(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))
class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(unit(width, width), nn.ReLU(), unit(width, width))
    def forward(self, x):
        return torch.relu(x + self.branch(x))
stages = [nn.Sequential(unit(a, b, 2), Residual(b), Residual(b)) for a, b in ((3, 32), (32, 64), (64, 128))]
model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
x, y = torch.randn(32, 3, 64, 64), torch.randint(10, (32,))
"""
    + _STEP.format(optimizer="AdamW")
)

CUDA_RESNET = (
    _HEAD
    + """
import torchvision
model = torchvision.models.resnet18().cuda()
x, y = torch.randn(64, 3, 224, 224, device="cuda"), torch.randint(1000, (64,), device="cuda")
"""
    + _STEP.format(optimizer="AdamW")
)

CUDA_LEAST = (
    _HEAD
    + """
weight = torch.ones(16, 16, device="cuda", requires_grad=True)
def step(rows):
    weight.grad = None
    (torch.ones(rows, 16, device="cuda") @ weight).sum().backward()
"""
)

ENGINE = """%%writefile engine.py
import torch
from torch import nn
def loader(batches):
    batch = torch.randn(2, 3, 32, 32), torch.zeros(2, dtype=torch.long)
    return torch.utils.data.DataLoader([batch] * batches, batch_size=None)
def loss_of(model, x, y):
    return nn.functional.cross_entropy(model(x.cuda()), y.cuda())
def train(model, optimizer, loader, losses=None):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        loss = loss_of(model, x, y)
        loss.backward()
        optimizer.step()
        if losses is not None:
            losses.append(loss.detach())
@torch.no_grad()
def validate(model, loader):
    model.eval()
    for x, y in loader:
        loss_of(model, x, y)
def fit(model, optimizer, training, validation, epochs):
    for epoch in range(epochs):
        train(model, optimizer, training)
        validate(model, validation)
"""


def loop(steps: int) -> str:
    return f"for _ in range({steps}):\n    step()"
