# transformers' Trainer in place of the built-in loop. See my_loop.py.
trainer: my_loop:train
model: distilbert/distilgpt2
data: {train: ../sweeps/recipes/support-requests.csv}
train: {steps: 18, eval_every: 6, batch_size: 8, max_length: 128, options: {eval_share: 0.2}}
arms:
  full: {method: full}
  lora: {method: lora}
search: {trials: 4, seeds: 2}
