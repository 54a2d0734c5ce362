"""How much goes through the model at once. The loop and the prediction of its memory both read this."""

from trainables.settings import Settings

CHUNK_LOGITS = {"cpu": 2**24, "mps": 2**25, "cuda": 2**26}
SHORT_ROW = 384  # up to here the CPU keeps a row's attention weights for the backward pass
QUERY_TILE = 64


def pass_tokens(device: str, base_learns: bool) -> int:
    """Without a micro_batch_size, a batch is split into micro-batches of up to about this many tokens."""
    if device == "cpu":
        # Small passes stay in the processor's cache, but each one casts every weight that learns.
        return 1024 if base_learns else 512
    return 4096 if device == "cuda" else 2048


def chunk_logits(device: str, head_learns: bool) -> int:
    """Each chunk adds a whole matrix to the head's gradient, so a head that learns takes fewer chunks."""
    return CHUNK_LOGITS[device] * (4 if head_learns else 1)


def answer_room(longest_reference: float) -> int:
    """Without max_new_tokens, an answer may take as many tokens as the longest reference and a few more."""
    return int(1.25 * longest_reference) + 1


def generation_rows(settings: Settings) -> int:
    """Generating keeps no activations, so many more rows fit than in training."""
    return 4 * (settings.micro_batch_size or settings.batch_size) + 12


def generation_tokens(settings: Settings) -> int:
    """The most that a batch of answers holds, prompts and padding included.

    A token of it takes under a tenth of what training keeps of one, or half with gradient checkpointing.
    """
    trained = (settings.micro_batch_size or 0) * settings.max_length or pass_tokens("cuda", False)
    return max(4096, trained * (2 if settings.gradient_checkpointing else 8))


def prompted_rows(settings: Settings, longest: float) -> int:
    """The rows that one pass scores behind a few-shot prompt. Each has a copy of its keys and values."""
    return min(max(int(generation_tokens(settings) // longest), 1), 64)
