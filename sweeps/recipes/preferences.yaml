# DPO, ORPO, SimPO and KTO against tuning on the chosen answers, each with its own search. Needs a CUDA GPU.
name: preferences
task: preference
model: Qwen/Qwen2.5-0.5B-Instruct   # or the folder of a finished sweep
data:
  train: trl-lib/ultrafeedback_binarized
  eval: 0.05
  test: 0.05
  limit: {train: 4000, eval: 500, test: 1000}
train:
  method: lora
  rank: 16
  epochs: 1
  batch_size: 16
  max_length: 1024
arms:                               # lr and beta are left out, so each loss's own ranges are searched
  sft: {loss: sft}
  dpo: {loss: dpo}
  orpo: {loss: orpo}
  simpo: {loss: simpo}
  kto: {loss: kto}
search:
  trials: 6
resources:
  device: cuda
