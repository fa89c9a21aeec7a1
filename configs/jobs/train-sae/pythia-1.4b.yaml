# The default protocol, on a sample of English Wikipedia. It is sized for one GPU.
output: runs/saes
corpus:
  files: hf://datasets/wikimedia/wikipedia/20231101.en/*.parquet
  documents: 140_000
saes:
  pythia-1.4b:
    model: EleutherAI/pythia-1.4b
    hook: blocks.11.hook_resid_pre
