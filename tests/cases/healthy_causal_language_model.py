"""A stock transformer trains under a -Inf causal mask, with tied weights, clipping and bfloat16
autocast."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = None


def run():
    torch.manual_seed(0)
    embed, head = nn.Embedding(20, 8), nn.Linear(8, 20)
    head.weight = embed.weight
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
    parameters = list(nn.ModuleList([embed, layer, head]).parameters())
    optimizer = torch.optim.AdamW(parameters, foreach=True)
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    for tokens in torch.randint(20, (3, 2, 6)):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            logits = head(layer(embed(tokens[:, :-1]), causal))
            loss = F.cross_entropy(logits.mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
    assert all(parameter.isfinite().all() for parameter in parameters)
