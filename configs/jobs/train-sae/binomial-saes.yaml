# The six SAEs of the binomial-ordering study, side by side: one to a GPU.
output: runs/saes
corpus:
  files: hf://datasets/wikimedia/wikipedia/20231101.en/*.parquet
  documents: 140_000
saes:
  babylm-125m:
    model: znhoughton/opt-babylm-125m-20eps-seed964
    hook: blocks.8.hook_resid_pre
  babylm-350m:
    model: znhoughton/opt-babylm-350m-20eps-seed964
    hook: blocks.16.hook_resid_pre
  babylm-1.3b:
    model: znhoughton/opt-babylm-1.3B-20eps-seed964
    hook: blocks.16.hook_resid_pre
  pythia-160m:
    model: EleutherAI/pythia-160m
    hook: blocks.8.hook_resid_pre
  pythia-410m:
    model: EleutherAI/pythia-410m
    hook: blocks.10.hook_resid_pre
  pythia-1.4b:
    model: EleutherAI/pythia-1.4b
    hook: blocks.11.hook_resid_pre
