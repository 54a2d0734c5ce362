"""The steps, tokens and FLOPs that a trial will have, by arithmetic alone."""

import math
from dataclasses import dataclass
from functools import cached_property

from trainables.data.examples import RowSizes
from trainables.estimates.model_shape import ModelShape
from trainables.estimates.replaying import replaying_pays
from trainables.forward.passes import pass_tokens
from trainables.hardware.cards import Card
from trainables.losses import loss_of
from trainables.losses.loss import PreferenceLoss
from trainables.methods import METHODS
from trainables.optimizers import OPTIMIZERS
from trainables.settings import AUTO_EPOCHS, Device, Settings

# A short run reads one epoch, but no fewer and no more rows than these.
_SHORT_ROWS = (250, 2000)


def short_epochs(rows: int) -> float:
    """Return the length of the short runs on which an arm's settings are searched."""
    fewest, most = _SHORT_ROWS
    return min(math.ceil(fewest / rows), 4) if rows <= most else float(f"{most / rows:.2g}")


def expected_epochs(rows: int) -> int:
    """Guess the length that will be found, for planning. The fewer the rows, the more often they are read."""
    return 6 if rows < 2000 else 3 if rows < 10_000 else 2


def epochs_to_find(found: float, decay_share: float) -> float:
    """Return the epochs that a trial trains for to find that length: one length more, and the cool-downs."""
    longest = next((epochs for epochs in AUTO_EPOCHS if epochs > found), AUTO_EPOCHS[-1])
    return longest + decay_share * sum(epochs for epochs in AUTO_EPOCHS if epochs < longest)


def can_shard(settings: Settings, *, frozen_base: bool) -> bool:
    """Whether FSDP can train this. An adapter is sharded only if its `frozen_base` is to be."""
    method = METHODS[settings.method]
    if not method.is_adapter:
        return OPTIMIZERS[settings.optimizer].can_shard and settings.weight_precision != "bf16"
    return frozen_base and method.can_shard_base and settings.quantization == "none"


@dataclass(frozen=True)
class Workload:
    """One trial's settings, on its model and data."""

    settings: Settings
    model: ModelShape
    sizes: RowSizes
    workers: int = 1
    is_sharded: bool = False
    room_mb: float | None = None  # the most that its prediction may be, under a limit on memory
    card: Card | None = None

    @property
    def trains(self) -> bool:
        return METHODS[self.settings.method].trains

    @property
    def prompt_tokens(self) -> float:
        """About what the system prompt and the examples add to each held-out row."""
        if self.trains:
            return 0
        row = self.sizes.train_tokens / self.rows + 2  # with what parts it from the next
        return self.settings.shots * row + len(self.settings.system or "") / 3

    @property
    def scored_tokens(self) -> float:
        """Of one evaluation. On the packed path, the rows share their prompt."""
        own = self.sizes.held_out_tokens["eval"]
        return own + self.prompt_tokens * (1 if self.model.packed else own / self.mean_length)

    @property
    def base_learns(self) -> bool:
        return not METHODS[self.settings.method].is_adapter

    @property
    def loss(self) -> PreferenceLoss:
        return loss_of(self.settings)

    @property
    def answers(self) -> float:
        """Of a row that is trained on. Lengths here are of whole rows, so a pair's has its prompt twice."""
        return self.sizes.examples_per_row if self.loss.reads_rejected else 1

    @property
    def computed_share(self) -> float:
        """Of a row's tokens. The packed path computes a pair's prompt once, unless dropout is on."""
        is_noisy = self.settings.dropout or self.settings.adapter_dropout
        return 1.0 if is_noisy else self._share_of(self.answers)

    @property
    def scored_share(self) -> float:
        """The same for a held-out row, of which every loss scores all answers."""
        return self._share_of(self.sizes.examples_per_row)

    def _share_of(self, answers: float) -> float:
        return 1 - self.model.packed * (1 - self.sizes.answer_share) * (1 - 1 / answers)

    @property
    def keys(self) -> float:
        """The length of the example that the average token is in."""
        return self.mean_square_length / self.mean_length / self.answers

    def reference_tokens(self, seeds: int) -> float:
        """At most, of the train rows that such trials meet and their mismatched answers."""
        met = min(seeds * self.tokens, self.rows * self.mean_length)
        return met * (self.loss.needs_reference + self.loss.needs_kl)

    @cached_property
    def _lengths(self) -> list[float]:
        """A row's last token is only ever a target."""
        most = self.settings.max_length
        return [(min(length, most) - 1) * self.answers for length in self.sizes.lengths] or [most]

    @cached_property
    def mean_length(self) -> float:
        return sum(self._lengths) / len(self._lengths)

    @cached_property
    def mean_square_length(self) -> float:
        return sum(length**2 for length in self._lengths) / len(self._lengths)

    @property
    def longest(self) -> float:
        return self.answers * min(self.sizes.longest or self.settings.max_length, self.settings.max_length)

    @property
    def rows(self) -> int:
        rows: float = self.sizes.rows or (self.sizes.train_tokens - 1) // self.settings.max_length
        if sample := self.settings.train_rows:  # a conversation may be several examples
            rows = sample * self.sizes.rows / (self.sizes.whole_rows or self.sizes.rows)
        return max(1, round(rows * (1 if self.loss.reads_rejected else self.sizes.chosen_share)))

    @property
    def batch_rows(self) -> int:
        return min(self.settings.batch_size, self.rows)

    @property
    def own_rows(self) -> int:
        """Of a batch, those of one worker."""
        return math.ceil(self.batch_rows / self.workers)

    @property
    def target_share(self) -> float:
        share = self.sizes.answer_share
        if self.loss.imitates == "all":  # the chosen answer's prompt
            return share + (1 - share) / self.answers
        return 1.0 if self.settings.loss_on == "all" else share

    @property
    def steps(self) -> int:
        """Under `epochs: auto`, those of the length that is expected to be found."""
        settings = self.settings
        if not self.trains:
            return 0
        if settings.steps is not None:
            return settings.steps
        if tokens := settings.tokens or (settings.flops and settings.flops / self.flops_per_token()):
            return max(1, int(tokens / self.mean_length / self.batch_rows))
        epochs = expected_epochs(self.rows) if settings.epochs == "auto" else settings.epochs or 1
        return math.ceil(epochs * math.ceil(self.rows / settings.batch_size))

    @property
    def short_epochs(self) -> float:
        """Under `epochs: auto`, the length of the short runs on which the settings are searched."""
        return short_epochs(self.rows)

    @property
    def long_epochs(self) -> float:
        """Under `epochs: auto`, the epochs that a long run is expected to train, cool-downs included."""
        return epochs_to_find(expected_epochs(self.rows), self.settings.decay_share)

    @property
    def finding_factor(self) -> float:
        """The work of a run that finds its length, over that of `steps`. It is 1 for a fixed length."""
        return self.long_epochs / expected_epochs(self.rows) if self.settings.finds_length else 1.0

    @property
    def tokens(self) -> float:
        """An epoch's last batch may be short."""
        epochs, steps = divmod(self.steps, math.ceil(self.rows / self.settings.batch_size))
        return (epochs * self.rows + steps * self.settings.batch_size) * self.mean_length

    def flops_per_token(self, *, backward: bool = True) -> float:
        """As a trial counts its `flops`."""
        model, learns = self.model, self.base_learns
        weights = model.active_weights + self.target_share * model.vocabulary * model.width
        adapters = 0 if learns else model.active_adapter_parameters(self.settings)
        pairs = (self.keys + 1) / 2
        attention = 2 * model.layers * model.heads * model.head_size * pairs
        if not backward:
            return 2 * (weights + adapters + attention)
        return (6 if learns else 4) * weights + 6 * (adapters + attention)

    def can_record(self, device: Device) -> bool:
        """Whether its tokens are generated by a CUDA graph, as far as the model's shape tells."""
        settings, model = self.settings, self.model
        is_fused = self.base_learns or not self.trains or METHODS[settings.method].can_fuse
        is_plain = is_fused and not settings.adapter_dropout and settings.quantization != "int8"
        is_dense = not (model.stacks or model.traits.caps_scores or model.traits.has_sinks)
        return device == "cuda" and self.workers == 1 and model.packed and is_dense and is_plain

    def is_replayed(self, device: Device) -> bool:
        """The same for its training passes."""
        settings, model = self.settings, self.model
        drops = model.attention_dropout if settings.dropout is None else settings.dropout
        has_kernel = not drops and model.head_size <= 128 and (not self.card or self.card.precision == "bf16")
        flops = 4 * model.block_weights / model.layers
        pays = replaying_pays(settings, self.steps, self.mean_length, flops, self.card)
        return self.trains and self.can_record(device) and has_kernel and pays

    def passes_a_step(self, device: Device) -> int:
        """Of one worker."""
        if micro := self.settings.micro_batch_size:
            return math.ceil(self.own_rows / micro)
        return min(self.own_rows, math.ceil(self.own_rows * self.mean_length / self._pass_tokens(device)))

    def _pass_tokens(self, device: Device) -> int:
        return self.settings.micro_batch_tokens or pass_tokens(device, self.base_learns)

    def has_one_pass(self, device: Device) -> bool:
        """In every step, however long its rows."""
        rows = self.settings.micro_batch_size or self._pass_tokens(device) / max(self._lengths)
        return self.own_rows <= rows

    def largest_pass(self, device: Device) -> float:
        """The tokens of the largest pass through the model that the run is likely to meet."""
        micro = self.settings.micro_batch_size
        rows = min(micro or self.own_rows, self.own_rows)
        passes = max(self.steps, 1) * math.ceil(self.batch_rows / rows)
        deviation = math.sqrt(max(self.mean_square_length - self.mean_length**2, 0))
        # The largest of n normal draws is near √(2 ln n) deviations up. Lengths have a longer tail than that.
        luck = math.sqrt(2 * math.log(passes + 1) * rows) * deviation
        met = min(1, passes * rows / self.rows) * (self.longest - self.mean_length)
        tokens = min(rows * self.mean_length + max(luck, met), rows * self.longest)
        if most := self.settings.micro_batch_tokens:
            alone = self.mean_length + min(1, max(self.steps, 1) * self.own_rows / self.rows) * (
                self.longest - self.mean_length
            )
            tokens = min(tokens, max(most, alone, max(self._lengths)))
        elif micro is None:
            even = self.own_rows * self.mean_length / self.passes_a_step(device)
            uneven = max(pass_tokens(device, self.base_learns) + self.mean_length / 2, self.mean_length + met)
            tokens = min(
                tokens, uneven if deviation else math.ceil(even / self.mean_length) * self.mean_length
            )
        if self.model.packed:
            return tokens
        return min(rows, tokens / self.mean_length) * min(
            self.mean_length + max(met, 3 * deviation), self.longest
        )
