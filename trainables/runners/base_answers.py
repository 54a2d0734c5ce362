"""Generate a base model's greedy answers. This runs in its own process, so its memory is freed at the end."""

from itertools import takewhile
from typing import Any

from trainables.faults import is_out_of_memory
from trainables.models.quantization.spec import Quantization
from trainables.models.source import ModelSource
from trainables.settings import Device, Precision

_BATCH_ROWS = 16


def base_answers(
    source: dict[str, Any],
    quantization: dict[str, Any],
    precision: Precision,
    device: Device,
    prompts: list[list[int]],
    stop_ids: list[int],
    most_tokens: int,
) -> list[list[int]] | str:
    """Return each answer's token ids, with its stop token if it reached one, or a text saying why not.

    The arguments and the result are plain JSON values.
    """
    import torch
    import transformers

    from trainables.hardware.devices import DTYPES, autocast, without_cudnn_attention
    from trainables.models.quantization.base import load_base
    from trainables.runners.staging import with_weights

    transformers.utils.logging.disable_progress_bar()
    found, held = with_weights(ModelSource.model_validate(source)), Quantization(**quantization)
    if not found.path.is_dir():
        return f"the worker has no folder {found.path}"
    answers, place, dtype = [], torch.device(device), DTYPES[precision]
    try:
        model = load_base(found, held, dtype, place).model
        # In place of the model's own, which may sample or have penalties.
        model.generation_config = transformers.GenerationConfig(
            do_sample=False, max_new_tokens=most_tokens, eos_token_id=stop_ids, pad_token_id=stop_ids[0]
        )
        for start in range(0, len(prompts), _BATCH_ROWS):
            batch = prompts[start : start + _BATCH_ROWS]
            width = max(map(len, batch))
            ids = torch.tensor([[stop_ids[0]] * (width - len(row)) + row for row in batch], device=place)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=place)
            with autocast(place, dtype), without_cudnn_attention():
                answers += model.generate(input_ids=ids, attention_mask=mask)[:, width:].tolist()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return "it does not fit in the memory of one device"
    return [row[: len(list(takewhile(lambda token: token not in stop_ids, row))) + 1] for row in answers]
