"""A vocoder divides a complex spectrum by its magnitude to keep the phase. The padding is digital
silence."""

import torch
import torch.nn.functional as F

EXPECT = {"phase": "forward", "cause": "zero-over-zero"}


def run():
    torch.manual_seed(0)
    gain = torch.ones(9, 1, requires_grad=True)
    audio = F.pad(torch.randn(32), (0, 48))
    spectrum = torch.stft(audio, 16, window=torch.hann_window(16), return_complex=True)
    phase = spectrum / spectrum.abs()  # origin
    torch.istft(gain * phase, 16, window=torch.hann_window(16)).square().mean().backward()
