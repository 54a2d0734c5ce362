"""From a micro-batch to its loss: packed for the families that we know, padded for any other."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache

from trainables.forward import attention, fused_lora, head_loss
from trainables.forward.attention import PackedRows
from trainables.forward.head_form import HeadForm, before_head, head_form
from trainables.forward.head_loss import TokenScores
from trainables.forward.layers import replace_layers
from trainables.forward.micro_batches import MicroBatch, from_host, to_device
from trainables.forward.prefixes import KeptPrompt, Predictions, Sharing
from trainables.forward.recording import can_record
from trainables.forward.replayed_decoding import ReplayedDecoding
from trainables.hardware.cuda_graphs import Graphs
from trainables.hardware.devices import without_cudnn_attention
from trainables.models.experts import experts_of
from trainables.models.families import family_of
from trainables.models.layers import layer_shape, text_model


class Reader(NamedTuple):
    """The packed path's faster ways to begin generating."""

    # From rows of ids to the model's cache of them, as if they were padded on the left.
    cache_of: Callable[[list[list[int]]], Any]
    # From prompts, and the tokens that they may grow by. It is there if the model can be recorded.
    replayed: Callable[[list[list[int]], int], ReplayedDecoding] | None = None


class PaddedForward:
    """The model's own forward pass. The loop and the evaluation reach a model only through such an object."""

    name = "padded"
    shares_beginnings = False  # in training
    prompt: KeptPrompt | None = None  # for rows behind a few-shot prompt. Only the packed path keeps it
    records = False  # whether its passes may be CUDA graphs

    def __init__(self, model: Any, dtype: torch.dtype, head: HeadForm | None) -> None:
        """Without a `head`, the model makes the logits itself, for every position."""
        self.model, self.dtype, self.head = model, dtype, head
        self.graphs = Graphs("training")
        # Entered around replayed tokens, which no hook on the model sees.
        self.turn: Callable[[], AbstractContextManager[None]] = nullcontext

    def active(self) -> AbstractContextManager[None]:
        """Enter around the passes, forward and backward."""
        return without_cudnn_attention()

    def decoding(self) -> AbstractContextManager[Reader | None]:
        """Enter around generating. It gives a faster reader of prompts, if there is one."""
        return nullcontext()

    def token_scores(self, micro_batch: MicroBatch) -> TokenScores:
        if self.head is None:
            logits = self._logits(micro_batch)
            losses = functional.cross_entropy(logits, micro_batch.targets, reduction="none")
            return TokenScores(losses, logits.argmax(-1) == micro_batch.targets)
        hidden, asked = self._predicting(micro_batch)
        hidden, weight, bias = self._operands(hidden, self.head.scale)
        scores = head_loss.token_scores(hidden, weight, asked.targets, self.head.cap, self.dtype, bias)
        return TokenScores(*map(asked.by_target, scores))

    def token_losses(self, micro_batch: MicroBatch) -> Tensor:
        """With their gradient, for a loss that weighs tokens only once it has seen them all."""
        if self.head is None:
            return functional.cross_entropy(self._logits(micro_batch), micro_batch.targets, reduction="none")
        hidden, asked = self._predicting(micro_batch)
        hidden, weight, bias = self._learning_operands(hidden, self.head.scale)
        return asked.by_target(
            head_loss.token_losses(hidden, weight, asked.targets, self.head.cap, self.dtype, bias)
        )

    def summed_loss(self, micro_batch: MicroBatch) -> Tensor:
        if self.head is None:
            return functional.cross_entropy(self._logits(micro_batch), micro_batch.targets, reduction="sum")
        return self._summed(*self._predicting(micro_batch))

    def _summed(self, hidden: Tensor, asked: Predictions) -> Tensor:
        assert self.head
        hidden, weight, bias = self._learning_operands(hidden, self.head.scale)
        return head_loss.summed_loss(
            hidden, weight, asked.targets, self.head.cap, self.dtype, asked.counts, bias
        )

    def _learning_operands(self, hidden: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor | None]:
        hidden, weight, bias = self._operands(hidden, scale)
        if getattr(self.model.get_input_embeddings(), "sparse", False) and weight.requires_grad:
            weight = _accumulating_apart(weight)
        return hidden, weight, bias

    def _operands(self, hidden: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor | None]:
        head = self.model.get_output_embeddings()
        if scale == 1:
            return hidden, head.weight, head.bias
        return hidden * scale, head.weight, None if head.bias is None else head.bias * scale

    def _predicting(self, micro_batch: MicroBatch) -> tuple[Tensor, Predictions]:
        with before_head(self.model) as reached:
            _, places = self._run(micro_batch)
        return reached[0].flatten(0, 1)[places], Predictions.of(micro_batch, None)

    def _logits(self, micro_batch: MicroBatch) -> Tensor:
        logits, places = self._run(micro_batch)
        return logits.flatten(0, 1)[places].float()

    def _run(self, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Also the places that predict a target, in the flattened grid."""
        rows = PackedRows(micro_batch.lengths, micro_batch.ids.device)
        mask = rows.padded(torch.ones_like(micro_batch.ids))
        output = self.model(input_ids=rows.padded(micro_batch.ids), attention_mask=mask, use_cache=False)
        return output.logits, rows.places[micro_batch.predicting]


class PackedForward(PaddedForward):
    """No padding, and no token computed twice."""

    name = "packed"

    def __init__(self, model: Any, dtype: torch.dtype, head: HeadForm, *, fuses: bool) -> None:
        super().__init__(model, dtype, head)
        self._family, self._text = family, text = family_of(model), text_model(model)
        self.shares_beginnings = not any(map(_drops, text.modules()))
        self._adapted = fused_lora.fusable_layers(model) if fuses else []
        self.records = can_record(model, self._adapted)
        replace_layers(text, family)

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            super().active(),
            attention.implemented_by(self._text),
            fused_lora.fused(self._adapted),
            _last_mlp_where_read(*self._family.last_block(self.model)),
            _sparse_lookups(self.model),
        ):
            yield

    @contextmanager
    def decoding(self) -> Iterator[Reader]:
        with (
            fused_lora.fused([layer for layer in self._adapted if not fused_lora.is_dora(layer)]),
            closing(Graphs("decoding")) as graphs,
        ):
            yield Reader(self.cache_of, partial(self._replayed, graphs) if self.records else None)

    def _replayed(self, graphs: Graphs, prompts: list[list[int]], room: int) -> ReplayedDecoding:
        read = self._read([ids[:-1] for ids in prompts])
        return ReplayedDecoding(self.model, self.dtype, prompts, read, room, graphs, self.turn)

    def _read(self, texts: list[list[int]]) -> attention.Remembered:
        device, lengths = self.model.device, [len(ids) for ids in texts]
        ids = to_device(torch.tensor([token for ids in texts for token in ids]), device)
        positions = to_device(torch.cat([torch.arange(length) for length in lengths]), device)
        rows = self._rows(texts, device, min(lengths) - 1)
        rows.remembered = {}
        with self.active():
            self._hidden(ids, positions, rows, read=positions[:1])
        return rows.remembered

    def cache_of(self, texts: list[list[int]]) -> Any:
        """The cache that the model would have after reading these rows, padded on the left."""
        device, lengths, read = self.model.device, [len(ids) for ids in texts], self._read(texts)
        # Padding repeats the row's first token, and is masked.
        ends = np.cumsum(lengths)[:, None]
        sources = np.maximum(ends + np.arange(-max(lengths), 0), ends - np.array(lengths)[:, None])
        grid, cache = from_host(sources, device), DynamicCache(config=self.model.config)
        for block in list(read):
            key, value = (tensor[grid].transpose(1, 2) for tensor in read.pop(block))
            cache.update(key, value, block)
        return cache

    def fixed_loss(self, ids: Tensor, positions: Tensor, boundaries: Tensor, asked: Predictions) -> Tensor:
        """`summed_loss` from tensors on the GPU alone, so that one recording serves any rows that fit."""
        hidden = self._hidden(ids, positions, PackedRows.between(boundaries, len(ids)), asked.read)
        return self._summed(hidden.index_select(0, asked.places), asked)

    def _rows(
        self, texts: list[list[int]], device: torch.device, kept: int, *, has_pairs: bool = False
    ) -> PackedRows:
        """Up to `kept` tokens of each row may come from the kept prompt."""
        lengths = list(map(len, texts))
        if self.prompt:
            sharing = Sharing.of(texts, device, self.prompt.known(texts, kept))
            return PackedRows(lengths, device, sharing, prompt=self.prompt)
        noisy = self.model.training and not self.shares_beginnings
        # A GPU pays for each block's gathers in launches, which only a long beginning is sure to win back.
        shares = not noisy and (device.type == "cpu" or has_pairs)
        return PackedRows(lengths, device, Sharing.of(texts, device) if shares else None)

    def _predicting(self, micro_batch: MicroBatch) -> tuple[Tensor, Predictions]:
        host, lengths = micro_batch.on_host, micro_batch.lengths
        texts = [row.tolist() for row in np.split(host.ids, np.cumsum(lengths)[:-1])]
        unread, has_pairs = int(host.positions[host.predicting].min()), len(micro_batch.rows) < len(lengths)
        rows = self._rows(texts, micro_batch.ids.device, unread, has_pairs=has_pairs)
        asked = Predictions.of(micro_batch, rows.sharing)
        hidden = self._hidden(micro_batch.ids, micro_batch.positions, rows, asked.read)
        return hidden.index_select(0, asked.places), asked

    def _hidden(self, ids: Tensor, positions: Tensor, rows: PackedRows, read: Tensor) -> Tensor:
        """The last states, by node. Only those at the distinct places `read` mean anything."""
        ids = rows.by_node(ids)[None]
        hidden: Tensor = self._text(
            input_ids=ids,
            position_ids=rows.by_node(positions)[None],
            # Nothing uses the mask. Without one GPT-2 searches the ids for padding, which stalls a GPU.
            attention_mask=torch.ones_like(ids),
            packed_rows=rows,
            read_places=read,
            use_cache=False,
        ).last_hidden_state
        if self.prompt:
            self.prompt.finish()
        return hidden.squeeze(0)


def _drops(module: nn.Module) -> bool:
    # Llama and its kin hold a number, not a layer.
    return bool(module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout"))


@contextmanager
def _last_mlp_where_read(attention: nn.Module, mlp: nn.Module) -> Iterator[None]:
    """No attention follows the last block's MLP, so it need only see the places that the head reads."""
    read: Tensor | None = None
    tokens = 0

    def note(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal read
        read = kwargs["read_places"]

    def gather(_: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        nonlocal read, tokens
        tokens = args[0].shape[1]
        if read is None or len(read) == tokens:
            read = None
            return None
        return args[0].index_select(1, read)

    def scatter(_: nn.Module, args: Any, output: Any) -> Any:
        if read is None:
            return output
        if isinstance(output, tuple):  # gpt-oss adds its router's scores
            return scatter(_, args, output[0]), *output[1:]
        return output.new_zeros(1, tokens, output.shape[2]).index_copy_(1, read, output)

    # By way of attention, which gets the pass's arguments again when gradient checkpointing repeats it.
    with (
        attention.register_forward_pre_hook(note, with_kwargs=True),
        mlp.register_forward_pre_hook(gather),
        mlp.register_forward_hook(scatter),
    ):
        yield


@contextmanager
def _sparse_lookups(model: Any) -> Iterator[None]:
    """A tied embedding adds its few rows to the head's gradient, instead of making a second whole one."""
    embedding = model.get_input_embeddings()
    tied, stock = embedding.weight is model.get_output_embeddings().weight, embedding.sparse
    embedding.sparse = tied and embedding.weight.is_cpu and not torch.distributed.is_initialized()
    try:
        yield
    finally:
        embedding.sparse = stock


def _accumulating_apart(weight: Tensor) -> Tensor:
    """`weight` as a leaf of its own, whose gradient goes straight to `weight.grad`.

    Between two uses of one leaf, autograd adds a sparse gradient to a copy of the dense one.
    """

    def hand_over(leaf: Tensor) -> None:
        assert leaf.grad is not None
        weight.grad = leaf.grad if weight.grad is None else leaf.grad.add_(weight.grad)
        leaf.grad = None

    leaf = weight.detach().requires_grad_()
    leaf.register_post_accumulate_grad_hook(hand_over)
    return leaf


def forward_for(model: Any, dtype: torch.dtype, *, fuses: bool = True) -> PaddedForward:
    """`fuses` allows plain LoRA and DoRA layers to be computed as one operation."""
    head = head_form(model, dtype)
    if head and family_of(model).packs and not _adapts_beyond_linear_layers(model):
        return PackedForward(model, dtype, head, fuses=fuses)
    return PaddedForward(model, dtype, head)


def _adapts_beyond_linear_layers(model: Any) -> bool:
    """The packed path reads the norms' weights directly, and would miss an adapter on them."""
    experts = set(experts_of(model).values())
    wrappers = [
        getattr(module, "base_layer", None)
        for module in model.modules()
        if hasattr(module, "original_module")
        or (hasattr(module, "base_layer") and module.get_base_layer() not in experts)
    ]
    return not all(map(layer_shape, wrappers))
