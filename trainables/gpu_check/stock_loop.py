"""The loop that `--bench` compares with: transformers and peft alone, set up as well as they allow."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from trainables.data.examples import Example
from trainables.hardware.devices import DTYPES, autocast, without_cudnn_attention
from trainables.models.adapters import import_peft
from trainables.settings import Settings


class StockLoop:
    """A 16-bit base, rows packed end to end by their `position_ids`, and fused AdamW."""

    def __init__(self, base: Any, settings: Settings) -> None:
        peft = import_peft()
        config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules="all-linear")
        self.model, self._settings = peft.get_peft_model(base, config).train(), settings
        for layer in self.model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.cast_input_dtype_enabled = False  # autocast would only undo it
        self._learning = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._learning, lr=settings.lr, fused=True)
        self._scaler = torch.amp.GradScaler(base.device.type, enabled=settings.precision == "fp16")

    def step(self, rows: list[Example], packs_a_pass: int) -> torch.Tensor:
        device, packs = self.model.device, _packed(rows, self._settings.max_length)
        targets, losses = sum(int(row.supervised.sum()) for row in rows), []
        self._optimizer.zero_grad()
        for some in packs.split(packs_a_pass, dim=1):
            ids, positions, labels = (column.to(device, non_blocking=True) for column in some)
            with autocast(device, DTYPES[self._settings.precision]):
                loss = self.model(
                    input_ids=ids,
                    position_ids=positions,
                    labels=labels,
                    num_items_in_batch=targets,
                    use_cache=False,
                ).loss
            self._scaler.scale(loss).backward()
            losses.append(loss.detach())
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._learning, 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return torch.stack(losses).sum()

    def answer(self, prompts: list[list[int]], tokens: int) -> None:
        """Greedily, for so many tokens. Token 0 pads them."""
        ids = pad_sequence(list(map(torch.tensor, prompts)), True, 0, "left").to(self.model.device)
        # cuDNN's attention would plan anew for every token.
        with autocast(ids.device, DTYPES[self._settings.precision]), without_cudnn_attention():
            self.model.eval().generate(
                input_ids=ids,
                attention_mask=ids > 0,
                max_new_tokens=tokens,
                min_new_tokens=tokens,
                pad_token_id=0,
            )


def _packed(rows: list[Example], width: int) -> torch.Tensor:
    """[ids, positions and labels; packs; width]. Longest first, each row takes the first pack with room."""
    packs, filled = np.zeros((3, len(rows), width), dtype=np.int64), np.zeros(len(rows), dtype=int)
    packs[2] = -100
    for row in sorted(rows, key=lambda row: -len(row.ids)):
        length = len(row.ids)
        pack = int(np.argmax(filled + length <= width))
        columns = row.ids, np.arange(length), np.where(row.supervised, row.ids, -100)
        packs[:, pack, filled[pack] : filled[pack] + length] = columns
        filled[pack] += length
    return torch.from_numpy(packs[:, filled > 0])
