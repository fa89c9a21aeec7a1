# The default protocol, on a sample of English Wikipedia. It is sized for one GPU.
output: runs/saes
corpus:
  files: hf://datasets/wikimedia/wikipedia/20231101.en/*.parquet
  documents: 140_000
saes:
  pythia-410m:
    model: EleutherAI/pythia-410m
    hook: blocks.10.hook_resid_pre
