# How the best learning rate moves with the method and the rank. See benchmarks/README.md.
name: learning-rates
model: distilbert/distilgpt2
data:
  train: banking77/train.csv
  prompt: "Request: {text}\nIntent:"
  completion: " {category}"
  test: null
  limit: {train: 2000, eval: 100}
train:
  steps: 30
  batch_size: 8
  max_length: 128
  seed: {grid: [0, 1]}
  lr: {grid: [1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2]}
arms:
  full: {method: full, lr: {grid: [2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3]}}
  rank4: {method: lora, rank: 4}
  rank16: {method: lora, rank: 16}
  rank64: {method: lora, rank: 64}
search:
  trials: 10
  prune: false
  seeds: 0
