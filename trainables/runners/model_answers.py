"""Answer with a reference's model. This runs in its own process, so its memory is freed at the end."""

import math
from typing import Any

from trainables.errors import InputError
from trainables.faults import is_out_of_memory
from trainables.forward.passes import GENERATION_ROWS
from trainables.references.trained import ModelJob, ModelReplies, Spans, Weights


def model_answers(given: dict[str, Any]) -> dict[str, Any] | str:
    """Take a `ModelJob` and return its `ModelReplies`, both as JSON values, or a text saying why not."""
    try:
        return _replies(ModelJob.model_validate(given)).model_dump(mode="json")
    except Exception as error:  # a library may raise anything at a model that is not ours
        if is_out_of_memory(error):
            return "it does not fit in the memory of one device. Give it quantization: nf4"
        return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _replies(job: ModelJob) -> ModelReplies:
    import torch
    import transformers

    from trainables.hardware.detection import device_for, native_precision
    from trainables.hardware.devices import DTYPES, autocast, without_cudnn_attention
    from trainables.models.families import overflows_fp16
    from trainables.scoring.generation import Written, write_answers
    from trainables.scoring.label_choice import label_probabilities

    transformers.utils.logging.disable_progress_bar()
    found = device_for(job.device)
    fastest = native_precision(found)
    is_safe = fastest != "fp16" or not overflows_fp16(job.weights.source.config())
    dtype = DTYPES[job.weights.precision or (fastest if is_safe else "fp32")]
    device, batch, rows = torch.device(found), GENERATION_ROWS[found], len(job.prompts)
    model = _loaded(job.weights, dtype, device)
    shares, written, nats = [dict[str, float]()] * rows, [Written("", [], False)] * rows, [math.nan] * rows
    with torch.no_grad(), autocast(device, dtype), without_cudnn_attention():
        if not job.room:
            nats = [sum(_nats(model, ids, spans) for ids, spans in row) for row in job.examples]
        elif job.labels.ids:
            shares = label_probabilities(model, job.prompts, job.labels, batch, is_whole=False)
        else:
            tokenizer = job.tokenizer.tokenizer()
            written = write_answers(
                model, tokenizer, job.prompts, job.stop_ids, job.room, batch, stop_texts=job.stop_texts
            )
    return ModelReplies(
        texts=[one.text for one in written],
        is_cut=[one.is_cut for one in written],
        probabilities=shares,
        nats=[total if math.isfinite(total) else None for total in nats],
    )


def _loaded(weights: Weights, dtype: Any, device: Any) -> Any:
    from trainables.models import reloading
    from trainables.models.quantization.base import load_base
    from trainables.models.quantization.bnb_import import import_bitsandbytes

    source = weights.source
    if weights.keeps_type:
        return reloading.as_trained(source.path, None, device, trusted=source.trust_remote_code)
    import_bitsandbytes()
    model = load_base(source, weights.quantization, dtype, device).model
    return reloading.with_trials_adapter(model, weights.adapter) if weights.adapter else model


def _nats(model: Any, ids: list[int], spans: Spans) -> float:
    """Return the loss summed over the answers' tokens, or NaN if they do not fit in the context."""
    import torch

    from trainables.models.reference_pass import last_logits
    from trainables.scoring.decoding import context_of

    if len(ids) > context_of(model):
        return math.nan
    row = torch.tensor([ids], device=model.device)
    targets = torch.tensor([place for span in spans for place in range(*span)], device=model.device)
    logits = last_logits(model, row, len(ids) - spans[0][0] + 1)[0]
    before = logits[targets - 1 - len(ids)].float()
    return float(torch.nn.functional.cross_entropy(before, row[0, targets], reduction="sum"))
