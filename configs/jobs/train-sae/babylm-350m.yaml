# The default protocol, on a sample of English Wikipedia. It is sized for one GPU.
output: runs/saes
corpus:
  files: hf://datasets/wikimedia/wikipedia/20231101.en/*.parquet
  documents: 140_000
saes:
  babylm-350m:
    model: znhoughton/opt-babylm-350m-20eps-seed964
    hook: blocks.16.hook_resid_pre
