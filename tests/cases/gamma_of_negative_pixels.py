"""A renderer applies gamma correction after bicubic upsampling, which overshoots below zero at an
edge."""

import torch
import torch.nn.functional as F

EXPECT = {"phase": "forward", "cause": "fractional-power-of-a-negative"}


def run():
    texture = torch.zeros(1, 3, 6, 6)
    texture[..., 3:] = 1
    texture = (texture + 0.01).requires_grad_()
    linear = F.interpolate(texture, scale_factor=2, mode="bicubic")
    shown = linear ** (1 / 2.2)  # origin
    F.l1_loss(shown, torch.full_like(shown, 0.5)).backward()
