# A small model continues the modules of Python's own library.
# It needs no GPU, key or data set, and takes about a minute on two cores.
output: runs/demo-rollouts
model: HuggingFaceTB/SmolLM2-135M
mode: continuation
prompts: chiscope:python-stdlib
prefix_tokens: 64
max_new_tokens: 64
documents: 96
