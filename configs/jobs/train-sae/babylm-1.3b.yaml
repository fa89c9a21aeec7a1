# The default protocol, on a sample of English Wikipedia. It is sized for one GPU.
output: runs/saes
corpus:
  files: hf://datasets/wikimedia/wikipedia/20231101.en/*.parquet
  documents: 140_000
saes:
  babylm-1.3b:
    model: znhoughton/opt-babylm-1.3B-20eps-seed964
    hook: blocks.16.hook_resid_pre
