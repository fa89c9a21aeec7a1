# Reads modules of Python's standard library in the concepts of `chiscope atlas demo-atlas`.
output: runs/demo-annotate
atlas: runs/demo-atlas
characters: 4000
sets:
  python: {files: "chiscope:python-stdlib", documents: 64}
