"""From text to records: the model up to the hook, the SAE's encoder and the reduction.

Shapes in comments: T tokens in a batch, D the model's width, L latents, S segments (one window of
one document).
"""
