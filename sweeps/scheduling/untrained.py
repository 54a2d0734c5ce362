"""The settings with which a model is scored before any training."""

from search_spaces.space import Point
from sweeps.scheduling.standings import Standings
from trainables.methods.lora import LORA

# What the untrained model shares with a trial, so that it fits wherever that trial does.
_FOR_UNTRAINED = (
    *("model", "precision", "max_length", "batch_size", "micro_batch_size", "micro_batch_tokens", "loss_on"),
    *("quantization", "double_quantization", "group_size", "figquant_mode"),
    *("loss", "beta", "simpo_gamma", "desirable_weight", "undesirable_weight", "dropout"),
)


def untrained_point(standings: Standings, model: str) -> Point:
    coverages = standings.coverages.values()
    points = [p for c in coverages for p in [*c.workable, c.baseline] if p and p["model"] == model]
    like = min(
        points or [{"model": model}], key=lambda p: (p.get("quantization") != "none", "max_length" not in p)
    )
    # A new adapter changes nothing, and lets the base stay frozen in the compute type.
    point = {
        "method": LORA.name,
        "rank": 1,
        "steps": 0,
        "precision": standings.manifest.search.native_precision,
    }
    point["max_length"] = max(standings.manifest.sweep.values_of("max_length"))
    return point | {name: like[name] for name in _FOR_UNTRAINED if name in like}
