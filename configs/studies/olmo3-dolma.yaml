# How does what Olmo 3 writes unprompted differ from its pretraining data, stage by stage?
# It needs GPUs that hold a 7B model. It has been run only in miniature.
output: runs/olmo3-dolma
model: allenai/Olmo-3-1025-7B
sae: decoderesearch/olmo-3-saes:olmo-3-1025-7b/btk-mat-layer-16-k-100
max_tokens: 1024
min_tokens: 1
sink_ratio: null
match: all
reference: dolma
held_out: 0.2
sets:
  dolma:
    # Each source's percentage of the training tokens, which removed documents do not lower.
    weight_by: tokens
    sources:
      common_crawl:
        files: hf://datasets/allenai/dolma3_mix-6T-1025-7B/data/common_crawl*/*.jsonl.zst
        weight: 76.07
      olmocr_science_pdfs:
        files: hf://datasets/allenai/dolma3_mix-6T-1025-7B/data/olmocr_science_pdfs*/*.jsonl.zst
        weight: 13.57
      stack_edu:
        files: hf://datasets/allenai/dolma3_mix-6T-1025-7B/data/stack_edu*/*.jsonl.zst
        weight: 6.89
      finemath-3plus:
        files: hf://datasets/allenai/dolma3_mix-6T-1025-7B/data/finemath-3plus*/*.jsonl.zst
        weight: 2.56
      rpj-proofpile-arxiv:
        files: hf://datasets/allenai/dolma3_mix-6T-1025-7B/data/rpj-proofpile-arxiv*/*.jsonl.zst
        weight: 0.86
      dolma1_7-wiki-en:
        files: hf://datasets/allenai/dolma3_mix-6T-1025-7B/data/dolma1_7-wiki-en*/*.jsonl.zst
        weight: 0.04
    where_not: {text: "[REMOVED]"}
    documents: 50_000
  stage1:
    model: allenai/Olmo-3-1025-7B@stage1-step1413814
    <<: &rollouts
      documents: 10_000
      start: <|endoftext|>
      stop: [<|endoftext|>, <|im_end|>]
      # Every id from 100256 up.
      remove_tokens: [100256, 100257, 100258, 100259, 100260, 100261, 100262, 100263, 100264,
        100265, 100266, 100267, 100268, 100269, 100270, 100271, 100272, 100273, 100274, 100275,
        100276, 100277]
    group: base
  main: {<<: *rollouts, model: allenai/Olmo-3-1025-7B, group: base}
  sft: {<<: *rollouts, model: allenai/Olmo-3-7B-Instruct-SFT, group: instruct}
  dpo: {<<: *rollouts, model: allenai/Olmo-3-7B-Instruct-DPO, group: instruct}
  instruct: {<<: *rollouts, model: allenai/Olmo-3-7B-Instruct, group: instruct}
