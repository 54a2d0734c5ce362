# What to ship for all 77 intents of banking77 (PolyAI, CC BY 4.0). Give data.train and data.test your copies.
data:
  train: banking77/train.csv
  test: banking77/test.csv
  limit: {train: 1600, eval: 120, test: 300}  # sized for two CPU cores
  prompt: "{text}\nIntent:"
  completion: " {category}"
train: {epochs: 1, batch_size: 8, max_length: 128}
arms:
  small-prompt: {model: distilbert/distilgpt2, method: prompt, shots: 24}
  small-lora: {model: distilbert/distilgpt2, method: lora}
  small-full: {model: distilbert/distilgpt2, method: full}
  large-prompt: {model: openai-community/gpt2, method: prompt, shots: 24}
  large-lora: {model: openai-community/gpt2, method: lora}
  large-full: {model: openai-community/gpt2, method: full}
metrics: [accuracy, macro_f1]
search:
  objective: accuracy
  require: {accuracy: ">= 0.5"}
  trials: 1  # each preset's first guess. With a GPU, leave this and limit out
  seeds: 3
