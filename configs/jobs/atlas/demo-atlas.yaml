# All three stages on two cores, with no GPU, key or data set. A model wrote the sample's passages.
# So small a model tags well enough, but can hardly rate: see docs/atlas.md.
output: runs/demo-atlas
language_model: {model: HuggingFaceTB/SmolLM2-135M-Instruct, per_field: true}
encoder: sentence-transformers/all-MiniLM-L6-v2
domains:
  web: {files: "chiscope:atlas-sample", where: {kind: web}}
  encyclopedic: {files: "chiscope:atlas-sample", where: {kind: encyclopedic}}
  academic: {files: "chiscope:atlas-sample", where: {kind: academic}}
  math: {files: "chiscope:atlas-sample", where: {kind: math}}
  qa: {files: "chiscope:atlas-sample", where: {kind: qa}}
  code: {files: "chiscope:python-stdlib", documents: 40, chunks_per_document: 1, chunk_tokens: 96}
characters: 8000
tagging: {tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct, fields: 2}
clustering:
  embedder: sentence-transformers/all-MiniLM-L6-v2
  k: 64
  sweep: [16, 32, 64, 128]
  sweep_clusters: 12
coherence: {core: 4.8, random: 4.8, edge: 4.8}
merging: {similarity: 0.65, label_tags: 8}
taxonomy: {candidates: 1}
annotator: {held_out: 0.25, encoder_learning_rate: 0, batch: 32}
validation: {chunks: 24, labels: 2}
