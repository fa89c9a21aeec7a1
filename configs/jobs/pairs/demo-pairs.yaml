# Samples a few rollouts, and derives span pairs, whiteners and a crop pool from them.
# It needs no GPU, key or data set, and takes a minute or two on two cores.
# To use stored rollouts instead, add the override rollouts=runs/demo-rollouts.
output: runs/demo-pairs
rollouts:
  model: HuggingFaceTB/SmolLM2-135M
  mode: continuation
  prompts: chiscope:python-stdlib
  prefix_tokens: 32
  max_new_tokens: 96
  documents: 96
  splits: {ar_train: 0.85, ao_train: 0.15}
max_span: 16 # so that these few rollouts give more pairs than the model has dimensions
crops: {window: 16}
