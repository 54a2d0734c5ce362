# Prompting, full fine-tuning, LoRA and QLoRA of distilgpt2 on 150 support requests, in minutes on a CPU.
name: quickstart
model: distilbert/distilgpt2
data:
  train: support-requests.csv   # model-written and model-labelled: shipping, refund or account
  prompt: "Request: {text}\nIntent:"
  completion: " {category}"
train:
  steps: 30
  batch_size: 8
  max_length: 64
arms:                           # shots, lr and rank are left out, so each method's preset is searched
  prompt: {method: prompt}
  full: {method: full}
  lora: {method: lora}
  qlora: {method: lora, quantization: nf4}
metrics: [exact_match]
