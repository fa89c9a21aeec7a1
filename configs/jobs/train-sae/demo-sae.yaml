# A small SAE for Python code. It needs no GPU, key or data set, and takes two minutes on two cores.
output: runs/demo-sae
corpus:
  files: chiscope:python-stdlib
  documents: 192
max_tokens: 512
model: HuggingFaceTB/SmolLM2-135M
hook: model.layers.6
latents: 2048
k: 16
context: 256
batch_tokens: 256
learning_rate: 3e-3
dead_steps: 100
validation_tokens: 4096
validate_every: 32_768
floor_tokens: 131_072
cap_tokens: 229_376
loss_tokens: 1024
checkpoint_minutes: 0.25
