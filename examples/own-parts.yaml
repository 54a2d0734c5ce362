# LoRA beside a method and an optimizer from mine.py, each with its own search.
model: distilbert/distilgpt2
data:
  train: ../sweeps/recipes/support-requests.csv
  eval: 0.2
  prompt: "Request: {text}\nIntent:"
  completion: " {category}"
train: {steps: 20, batch_size: 8, max_length: 128}
arms:
  lora: {method: lora, rank: 8}
  lion: {method: lora, rank: 8, optimizer: "mine:lion", lr: {loguniform: [1e-4, 1e-2]}}
  vera:
    method: "mine:vera"
    rank: 256
    lr: {loguniform: [1e-2, 3e-1]}
    options: {d: {choice: [0.1, 1.0]}}
search: {trials: 3, seeds: 2}
