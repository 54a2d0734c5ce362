"""What a trial took: memory, time and work."""

from trainables.scoring.metrics.metric import Cost

PEAK_MEMORY = Cost("peak_memory_mb", label="memory", unit="MiB", is_objective=True)
TRAIN_SECONDS = Cost("train_seconds", label="time", unit="s", is_objective=True)
TRAINABLE_PARAMETERS = Cost("trainable_parameters", is_objective=True, is_counted=True)
WEIGHTS = Cost("weights_mb", label="weights", unit="MiB", is_objective=True, is_counted=True)
TOKENS_PER_SECOND = Cost("tokens_per_second", "max", is_objective=True)
EXAMPLES_PER_SECOND = Cost("examples_per_second", "max", label="examples/s", is_objective=True)

# What it would take to serve. Only confirm trials that generate answers are timed.
SERVING_SIZE = Cost("serving_mb", label="size to serve", unit="MiB", is_counted=True)
TOKENS_PER_ROW = Cost("eval_tokens_per_row", label="tokens/answer", is_counted=True)
ANSWERS_PER_SECOND = Cost("answers_per_second", "max", label="answers/s")
OF_SERVING = (SERVING_SIZE, TOKENS_PER_ROW, ANSWERS_PER_SECOND)

PEAK_RESERVED = Cost("peak_reserved_mb", unit="MiB")
PREDICTED_MEMORY = Cost("predicted_memory_mb", unit="MiB")
COMPILE_SECONDS = Cost("compile_seconds", unit="s")
REFERENCE_SECONDS = Cost("reference_seconds", unit="s")
BITS_PER_WEIGHT = Cost("bits_per_weight", label="bits")
TRAIN_TOKENS = Cost("train_tokens")
TRAIN_FLOPS = Cost("train_flops")
TFLOPS = Cost("tflops", "max", label="TFLOPS")
