"""How much goes through the model at once. The loop and the prediction of its memory both read this."""

CHUNK_LOGITS = {"cpu": 2**24, "mps": 2**25, "cuda": 2**26}
# Of a chunk, those in fp32 at once. On the CPU they stay in the processor's cache.
WIDE_LOGITS = {"cpu": 2**18, "mps": 2**25, "cuda": 2**24}
SHORT_ROW = 384  # up to here the CPU keeps a row's attention weights for the backward pass
QUERY_TILE = 64
# A batch of generated answers has at most so many rows, and so many tokens with its prompts and padding.
# Generating keeps no activations, so training's micro-batch says nothing of what fits.
GENERATION_ROWS = {"cpu": 48, "mps": 48, "cuda": 128}
MOST_GENERATION_TOKENS, FEWEST_GENERATION_TOKENS = 32_768, 4096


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


def prompted_rows(tokens: int, longest: float) -> int:
    """The rows that one pass scores behind a few-shot prompt. Each has a copy of its keys and values."""
    return min(max(int(tokens // longest), 1), 64)


def unread_tokens(decoded: int) -> int:
    """How many more tokens a GPU decodes before the host waits for it, to see which rows have ended.

    Short answers are the usual kind, so the first looks come soon.
    """
    return min(1 + decoded // 2, 8)
