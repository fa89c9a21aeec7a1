"""Questions to a language model, whose answers are parsed, stored and paid for once."""
