# nanoGPT's small character model as the baseline, and a search at the same size and tokens. Runs on a CPU.
name: shakespeare
task: pretrain
data:
  train: input.txt              # set data.train to Tiny Shakespeare, from karpathy/char-rnn
  eval: 0.1
  test: null                    # nanoGPT's split, so that the losses compare
  tokenizer: char
train:
  layers: 4
  heads: 4
  width: 128
  max_length: 64
  batch_size: 12
  steps: 2000
  warmup: 100
  schedule: cosine
  final_lr_ratio: 0.1
  betas: [0.9, 0.99]
  weight_decay: 0.1
  dropout: 0
arms:
  gpt2:
    architecture: gpt2
    baseline: {lr: 1e-3}
  llama:
    architecture: llama
search:
  trials: 3
  seeds: 0
