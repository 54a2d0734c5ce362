"""The families that differ from the defaults only in their traits, by transformers' `model_type`."""

from trainables.models.families.family import Family

OTHERS = (
    # Gemma 2: capped scores and logits, and four norms a block with a formula of their own.
    Family("gemma2", packs=True, norms_per_block=4, caps_scores=True),
    # Gemma 3's text model: Gemma 2 with norms on query and key in place of the cap on scores.
    Family("gemma3_text", packs=True, norms_per_block=4),
    # Gemma 4's text model: heads whose size differs by block, and blocks that reuse earlier keys and values.
    Family("gemma4_text", packs=True, norms_per_block=5, norms_heads=True, router_gives_logits=False),
    # gpt-oss: a mixture of experts whose attention has a learned sink in each head.
    Family("gpt_oss", packs=True, has_sinks=True, gate_steps=3),
    # Granite: Llama with multipliers, one of them on the logits.
    Family("granite", packs=True, llama_layers=True),
    # Ministral 3's text model: Mistral with queries that grow with their position.
    Family("ministral3", packs=True, llama_layers=True),
    # Mistral: Llama with a sliding window.
    Family("mistral", packs=True, llama_layers=True),
    # OLMo: Llama with norms that have no weights.
    Family("olmo", packs=True),
    # OLMo 2: norms after attention and the MLP, and on query and key.
    Family("olmo2", packs=True, norms_per_block=4),
    # OLMo 3: OLMo 2 with a sliding window.
    Family("olmo3", packs=True, norms_per_block=4),
    # Phi-1 and Phi-2: attention and MLP side by side, and a head with a bias.
    Family("phi", packs=True, norms_per_block=1),
    # Phi-3 and Phi-4: Llama with query, key and value in one matrix, and gate and up in another.
    Family("phi3", packs=True),
    # Qwen2 and Qwen2.5: Llama with biases on query, key and value.
    Family("qwen2", packs=True, llama_layers=True),
    # Qwen1.5 and Qwen2 as mixtures of experts, with one expert that all tokens share.
    Family("qwen2_moe", packs=True, llama_layers=True),
    # Qwen3: Llama with norms on query and key.
    Family("qwen3", packs=True, llama_layers=True),
    # Qwen3 as a mixture of experts.
    Family("qwen3_moe", packs=True, llama_layers=True),
    # SmolLM3: Llama with some blocks that have no positions.
    Family("smollm3", packs=True, llama_layers=True),
)
