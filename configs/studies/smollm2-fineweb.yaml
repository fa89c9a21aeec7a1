# How does what SmolLM2 writes differ from FineWeb-Edu, a main part of its training data?
# It is sized for one GPU. It has been run only in miniature.
output: runs/smollm2-fineweb
sae: chiscope:smollm2-135m-l12
reference: fineweb-edu
sets:
  fineweb-edu:
    files: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet
    documents: 20_000
  fineweb:
    files: hf://datasets/HuggingFaceFW/fineweb/sample/10BT/*.parquet
    documents: 4_000
  base:
    model: HuggingFaceTB/SmolLM2-135M
    documents: 4_000
  instruct:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    documents: 4_000
