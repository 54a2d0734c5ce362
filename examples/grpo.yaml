# TRL's GRPO in place of the built-in loop, with its rate and its KL penalty searched. Needs: pip install trl
trainer: grpo_loop:train
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: ../sweeps/recipes/support-requests.csv}
train:
  method: lora
  rank: 8
  steps: 24
  eval_every: 8
  batch_size: 16                # answers a step: two prompts, with eight generations each
  lr: {loguniform: [1e-5, 3e-3]}
  options: {generations: 8, answer_tokens: 12, eval_rows: 32}
arms:
  free: {options: {kl: 0}}
  anchored: {options: {kl: {loguniform: [0.01, 0.3]}}}
metrics: [{name: reward, direction: max}]
search: {objective: reward, trials: 4, seeds: 2}
