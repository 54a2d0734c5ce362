"""Whether the peers' packed rows see each other: a row's loss must not depend on the row before it.

python -m benchmarks.side_by_side.peers.isolation PLAN...
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.side_by_side.peers.sft import trainer_for


def losses_behind_two_rows(plan: dict) -> list[float]:
    first, second = plan["train"][:2]
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(plan, plan["trials"][0], folder)
        trainer.model.eval()
        batches = [
            trainer.data_collator([{"input_ids": ids, "labels": [-100] * len(ids)}, second])
            for ids in (first["input_ids"], first["input_ids"][::-1])
        ]
        return [trainer.prediction_step(trainer.model, batch, True)[0].item() for batch in batches]


def main() -> None:
    plans = [json.loads(Path(path).read_text()) for path in sys.argv[1:]]
    packed = [plan for plan in plans if plan["trainer"] == "sft"]
    for plan in {plan["model"]: plan for plan in reversed(packed)}.values():  # each model's first
        one, other = losses_behind_two_rows(plan)
        if one != other:
            raise SystemExit(f"The peers' packed rows attend to each other: the loss is {one} or {other}.")


if __name__ == "__main__":
    main()
