"""Trains a small model until it fails, and photographs the report for docs/images/report.png."""

import contextlib
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageChops

import anomaly

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "images" / "report.png"
MARGIN = 36

MODEL = """\
import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        queries, keys, values = self.qkv(x).chunk(3, dim=-1)
        scores = queries @ keys.mT
        weights = scores.exp()
        weights = weights / weights.sum(-1, keepdim=True)
        return self.out(weights @ values)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn = Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU())

    def forward(self, x):
        x = x + self.attn(x)
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, tokens, width):
        super().__init__()
        self.embed = nn.Embedding(tokens, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, tokens)

    def forward(self, tokens):
        return self.head(self.blocks(0.3 * self.embed(tokens)))
"""

TRAIN = """\
import anomaly
import torch
from model import Transformer

torch.manual_seed(0)
model = Transformer(tokens=16, width=32)
optimizer = torch.optim.Adam(model.parameters(), lr=0.015)
guard = anomaly.Guard(model, optimizer)


def forward_backward(tokens):
    loss = torch.nn.functional.cross_entropy(model(tokens).mT, tokens.roll(1, 1).cummax(1)[0])
    loss.backward()
    return loss


for step in range(2000):
    optimizer.zero_grad()
    guard.run(forward_backward, torch.randint(16, (8, 12)))
    if guard.check():
        optimizer.step()
"""


def failing_report() -> anomaly.Report:
    Path("model.py").write_text(MODEL)
    Path("train.py").write_text(TRAIN)
    sys.path.insert(0, str(Path.cwd()))
    try:
        runpy.run_path("train.py")
    except anomaly.AnomalyError as error:
        return error.report
    raise SystemExit("The model trained without a fault, so there is no report to show.")


def photograph(page: Path) -> Image.Image:
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        raise SystemExit("This needs Chromium. On Debian: apt-get install chromium")
    shot = page.with_suffix(".png")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--force-device-scale-factor=1.5",
        "--window-size=980,1400",
        f"--user-data-dir={page.parent / 'profile'}",
        f"--screenshot={shot}",
    ]
    subprocess.run([browser, *options, page.as_uri()], check=True, capture_output=True)
    picture = Image.open(shot).convert("RGB")
    *_, bottom = ImageChops.invert(picture).getbbox()
    return picture.crop((0, 0, picture.width, bottom + MARGIN))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        page = Path("report.html").absolute()
        failing_report().save_html(page)
        PICTURE.parent.mkdir(exist_ok=True)
        photograph(page).quantize(256, Image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
