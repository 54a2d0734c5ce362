"""How unevenly a mixture spreads tokens over its experts: the balancing loss of Fedus and others, 2021."""

from collections.abc import Iterable
from typing import Any

import torch

from trainables.data.examples import Example
from trainables.models.experts import experts_per_token
from trainables.models.families import family_of
from trainables.models.loading import is_stock

MEASURED_TOKENS = 4096


def router_loss(model: Any, examples: Iterable[Example]) -> float | None:
    """On the first rows, as transformers defines it. None if the model does not give its routers' logits."""
    if not is_stock(model) or not (chosen := experts_per_token(model)):
        return None
    sums, tokens, decisions = [], 0, 0
    for example in examples:
        ids = torch.from_numpy(example.ids)[None].to(model.device)
        output = model(input_ids=ids, use_cache=False, output_router_logits=True, logits_to_keep=1)
        if not getattr(output, "router_logits", None):
            return None
        weights = torch.cat([logits.flatten(0, -2) for logits in output.router_logits]).float()
        weights = weights.softmax(-1) if family_of(model).router_gives_logits else weights
        picks = torch.zeros_like(weights).scatter_(1, weights.topk(chosen).indices, 1)
        sums.append(torch.stack([picks.sum(0), weights.sum(0)]))
        decisions += len(weights)
        if (tokens := tokens + ids.numel()) >= MEASURED_TOKENS:
            break
    shares, means = torch.stack(sums).sum(0) / decisions
    return float(len(shares) * (shares * means).sum())
