"""Take the README's picture: a tracked cell with a finding, in a real JupyterLab.

Run it with the development environment's Python, and with Chromium on PATH.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PICTURE = ROOT / "docs" / "images" / "memtrack.png"
LARGEST = 250_000  # bytes

SET_UP = """\
%load_ext nbmem
import torch
from torch import nn

model = nn.Sequential(
    nn.Linear(512, 4096), nn.ReLU(inplace=True), nn.Linear(4096, 1024), nn.ReLU(inplace=True),
    nn.Linear(1024, 10),
)
optimizer = torch.optim.Adam(model.parameters())
loss_fn = nn.CrossEntropyLoss()
train = [(torch.randn(512, 512), torch.randint(10, (512,))) for _ in range(6)]
test = [torch.randn(512, 512) for _ in range(24)]"""

CELL = """\
%%memtrack
for x, y in train:
    optimizer.zero_grad()
    loss_fn(model(x), y).backward()
    optimizer.step()
predictions = [model(x) for x in test]"""


def main() -> None:
    sys.path.insert(0, str(ROOT))
    from tests.support.browser import Jupyter, Tab, chromium, find_chromium, point

    if (path := find_chromium()) is None:
        sys.exit("This needs chromium or Chrome on PATH.")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Jupyter(Path(folder), "jupyterlab")) as jupyter,
        chromium(path) as browser,
    ):
        jupyter.write("train.ipynb", [SET_UP, CELL, ""])
        tab = Tab(browser, width=1080, height=1500, device_scale_factor=2)
        notebook = jupyter.open(tab, "train.ipynb")
        notebook.run(0, 1, 2)  # the last takes the selection, and its toolbar, off the picture
        output = notebook.output(1)
        output.get_by_text("retained-graph").first.wait_for()
        output.locator(".nbmem-table").wait_for()
        tab.page.mouse.move(*point(output.locator(".nbmem-chart"), 0.4, 10))
        box = notebook.cell(1).bounding_box()
        tab.page.screenshot(path=PICTURE, clip=box | {"height": box["height"] - 4}, animations="disabled")
    shrink(PICTURE)
    print(f"Wrote {PICTURE} ({PICTURE.stat().st_size // 1000} KB).")


def shrink(picture: Path) -> None:
    from PIL import Image  # matplotlib depends on it

    if picture.stat().st_size > LARGEST:
        Image.open(picture).convert("RGB").quantize(256, dither=Image.Dither.NONE).save(
            picture, optimize=True
        )
    if picture.stat().st_size > LARGEST:
        sys.exit(f"{picture} is over {LARGEST // 1000} KB.")


if __name__ == "__main__":
    main()
