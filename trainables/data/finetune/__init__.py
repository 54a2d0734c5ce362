"""From rows to prompts and answers, split and tokenized."""
