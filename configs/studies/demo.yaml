# What does instruction tuning change in what a model writes, and how does code differ from both?
# It needs no GPU, key or data set, and takes a few minutes on two cores.
output: runs/demo
sae: chiscope:smollm2-135m-l12
max_tokens: 64
reference: base
held_out: 0.25
report: {examples: true}
sets:
  base:
    model: HuggingFaceTB/SmolLM2-135M
    documents: 448
  instruct:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    documents: 192
  python:
    files: chiscope:python-stdlib
    documents: 128
