# An SAE like the bundled chiscope:smollm2-135m-l12: the same model, hook, size and length of
# training, on a like mix of web text, Wikipedia and code.
output: runs/saes
corpus:
  documents: 2000
  sources:
    web: {files: hf://datasets/HuggingFaceFW/fineweb/sample/10BT/000_00000.parquet, weight: 0.6}
    wikipedia:
      files: hf://datasets/wikimedia/wikipedia/20231101.en/train-00000-of-00041.parquet
      weight: 0.25
    code: {files: chiscope:python-stdlib, weight: 0.15}
  weight_by: documents
max_tokens: 1024
saes:
  smollm2-135m-l12:
    model: HuggingFaceTB/SmolLM2-135M
    hook: model.layers.12
latents: 4096
k: 32
batch_tokens: 512
learning_rate: 1e-3
dead_steps: 200
validation_tokens: 40_000
validate_every: 100_000
floor_tokens: 1_000_000
cap_tokens: 1_000_000
loss_tokens: 8192
