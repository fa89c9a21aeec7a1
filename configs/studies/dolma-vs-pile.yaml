# Which concepts does Dolma 3's web text cover more, or less, than the Pile's?
# It needs a GPU that holds a 7B model. It has been run only in miniature.
output: runs/dolma-vs-pile
model: allenai/Olmo-3-1025-7B
sae: decoderesearch/olmo-3-saes:olmo-3-1025-7b/btk-mat-layer-16-k-100
max_tokens: 1024
min_tokens: 1
sink_ratio: null
match: all
reference: pile
sets:
  pile:
    # The SAE was trained on files 00 and 01.
    files:
      - hf://datasets/monology/pile-uncopyrighted/train/0[2-9].jsonl.zst
      - hf://datasets/monology/pile-uncopyrighted/train/[12][0-9].jsonl.zst
    where: {meta.pile_set_name: Pile-CC}
    documents: 12_000
  dolma:
    files: hf://datasets/allenai/dolma3_mix-6T-1025-7B/data/common_crawl-*/*.jsonl.zst
    where_not: {text: "[REMOVED]"}
    documents: 30_000
