"""How large each workload is."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Sizes:
    name: str
    rounds: int = 3
    intent_steps: int = 12
    intent_eval_rows: int = 32
    full_rates: tuple[float, ...] = (2e-5, 1e-4, 3e-4)
    lora_rates: tuple[float, ...] = (2e-4, 3e-4, 5e-4, 8e-4, 1.2e-3, 2e-3, 3e-3, 4e-3, 6e-3)
    alpaca_steps: int = 4
    alpaca_batch: int = 16
    pair_steps: int = 2
    pair_batch: int = 4
    pair_eval_rows: int = 6
    pair_length: int = 512
    pair_rates: tuple[float, ...] = (5e-5, 1e-4, 2e-4, 4e-4)
    betas: tuple[float, ...] = (0.05, 0.2)
    long_row: int = 2048
    large_llama: str = "1b"
    warm_trials: int = 4  # of each method
    many_trials: int = 500
    search_seeds: int = 100
    live_seconds: float = 180


USUAL = Sizes(name="bench")
LONG = replace(USUAL, name="bench-long", intent_steps=36, intent_eval_rows=128, pair_steps=8)
QUICK = Sizes(
    name="bench-quick",
    rounds=1,
    intent_steps=2,
    intent_eval_rows=8,
    full_rates=(2e-5,),
    lora_rates=(5e-4, 2e-3),
    alpaca_steps=1,
    alpaca_batch=2,
    pair_batch=2,
    pair_eval_rows=16,
    pair_length=80,
    pair_rates=(4e-4,),
    long_row=128,
    large_llama="one-layer",
    warm_trials=2,
    many_trials=40,
    search_seeds=3,
    live_seconds=45,
)
